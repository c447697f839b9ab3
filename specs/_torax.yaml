# What the two specs of coupled results share. A row is one scenario, at its final time.
conformal: 1
labels: TORAX 1.4.3 with the QLKNN_7_11 network (Google DeepMind, CC BY 4.0), not an experiment.

model: {sha256: "113b599bba93ba73739aac5da348567ef14a4676ca5cb4b2ffad10c94f49065d"}  # of model.onnx
inputs: [current, power, greenwald_fraction, pedestal_temperature]
outputs:
  stored_energy: {score: quantile, unit: MJ}
  fusion_gain: {score: quantile}

splits:
  test:
    about: 100 held-out scenarios.
    data: ../fixtures/torax/coupled-test.csv
    demonstrate: 0.75  # about what 59 + 100 scenarios can show nine times in ten
