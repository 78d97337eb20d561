"""Every family and option through every interface, beside stock Keras, on shapes drawn at random."""
