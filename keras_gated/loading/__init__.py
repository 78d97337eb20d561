"""Opens the files of any Keras from 2.0 on, with the meaning that they had there."""
