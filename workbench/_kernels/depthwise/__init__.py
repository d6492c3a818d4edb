"""Depthwise convolutions, with the batch norms and the activation on both sides of them.

A depthwise layer multiplies so little that a pass over its arrays costs as much. So each direction is a single pass, in
which the channels of a group take turns at each *block*: up to five positions along an axis. A channel prepares each
row that its windows read once, and keeps it in a small *ring* of rows.
"""
