"""One module for each verb. Nothing else in `surgery` imports these."""
