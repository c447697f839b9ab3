extends: _torax.yaml
use: The range of 19 TORAX runs with matched error draws, calibrated on 59 scenarios.

outputs:
  stored_energy: {transform: log}
  fusion_gain: {transform: log}
calibration: {data: ../fixtures/torax/coupled-calibration.csv}
splits:
  test: {coverage: exchangeable}
