extends: _torax.yaml
use: The range of 19 TORAX runs with matched error draws, as it is.

calibration: none
splits:
  test: {coverage: conservative}
