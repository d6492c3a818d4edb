"""The compiled kernels, and the runtime that calls them. Nothing here checks bounds: callers do.

The vector runs along the batch. A *tile* is 64 samples, stored as (*spatial, channel, lane), and a *lane* is one
sample's slot in it. A *row* of a tile is one feature of all its lanes, and a *site* is one spatial position of one
tile. A *tap* is one position of a convolution's window. A *panel* is a block of a matrix that fits in a cache. A
*band* is a few sites that go through several kernels while they are in the cache.

Every kernel does one *task*, its part of the work, from a tuple of arguments that it calls `op`. A sum over the batch
is split into *shards*, which depend on the shapes alone, so that the number of threads changes no bit. An *entry* is
one stored weight of a packed matrix, and a *segment* is the entries of one row in one panel.
"""
