"""Looking inside a model: gate values and gradients."""
