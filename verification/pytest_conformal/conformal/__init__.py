"""Conformity scores, calibration and interval prediction. Only `mapie_quantile` imports MAPIE."""
