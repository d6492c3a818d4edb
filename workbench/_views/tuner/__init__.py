"""The Tuner. Settings, Shelf, Worker and Session hold its state and know no widgets; the other modules draw it."""
