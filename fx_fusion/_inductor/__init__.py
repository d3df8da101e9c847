"""Every private API of Dynamo and Inductor that the compiler uses.

Inductor takes seconds to import, so its heavy modules are imported where they are needed.
"""
