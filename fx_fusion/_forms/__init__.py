"""Forms: the maths of a site as plain data. A fusion's own are in its folder.

Each form is generic in what stands for a tensor: a `View` in a site, a node in a rewrite, a
`Strided` layout in an op's checks and kernel, a `Variable` in its gradient, and a real tensor in
its reference. Every operand broadcasts against the form's `x`.

Exported programs store these class and field names. Add fields with defaults; never rename one.
"""
