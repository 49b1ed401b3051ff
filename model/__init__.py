"""What a detector is: boxes, the card, the network, its training and its scoring."""
