"""Every private name of Keras and TensorFlow that the package uses, and every patch that it makes."""
