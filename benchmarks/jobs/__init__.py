"""Three kinds of model that users bring, each trained whole in a new process, and then served."""
