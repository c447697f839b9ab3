extends: _mast-u.yaml
use: Core turbulent fluxes of a MAST-U-like plasma, with intervals that widen where the model is unsure.

outputs:
  Q_e: {score: normalized}
  Q_i: {score: normalized}
  Gamma_e: {score: normalized}
  # The model has no standard deviation for the sum, so its width is learned.
  Q_total:
    derived: ../fixtures/transport_derived.py:compute_total_heat_flux
    transform: signed-log
    unit: gyro-Bohm
    score: learned
