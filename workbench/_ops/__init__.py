"""What a node can do, a file per family; and the containers with which users write a graph down."""
