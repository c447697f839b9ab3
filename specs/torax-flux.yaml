conformal: 1
use: QLKNN's turbulent fluxes, for the core states of the TORAX scenarios in fixtures/torax.
labels: The QLKNN_7_11 network (Google DeepMind, CC BY 4.0), a model that stands in for a slow code.

model: {onnx: ../fixtures/torax/model.onnx}
inputs: [Ati, Ate, Ane, q, smag, x, Ti_Te, LogNuStar]
outputs:
  Q_i: &flux {transform: signed-log, score: normalized, unit: gyro-Bohm}
  Q_e: *flux
  Gamma_e: *flux

training: {data: ../fixtures/torax/flux-train.csv, group: run}
calibration:
  data: ../fixtures/torax/flux-calibration.csv
  group: run
  coordinates: [rho, time]
splits:
  test:
    about: 20 states from each of 100 held-out runs.
    data: ../fixtures/torax/flux-test.csv
    group: run
    coverage: exchangeable
