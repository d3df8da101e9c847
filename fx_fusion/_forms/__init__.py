"""Forms: the maths of a site as plain data. A fusion's own are in its folder.

Each form is generic in what stands for a tensor. The recogniser fills it with elements of graph
nodes, the rewrite with view nodes, and an op with real tensors. Every operand broadcasts against
the form's `x`.

Exported programs store these class and field names. Add fields with defaults; never rename one.
"""
