conformal: 1
use: The deposition profile of electron-cyclotron heating, as a source term for transport codes.
labels: raytrax 0.6

model:
  onnx: ../fixtures/ec-profile/model.onnx
inputs:
  density: {unit: 1e20/m^3}
  temperature: {unit: keV}
  field: {unit: T}
  poloidal_angle: {unit: degrees}
  toroidal_angle: {unit: degrees}
outputs:
  # The peak moves, so a fixed width for each radius would cover the tails and miss the peak.
  # Half of the cells are empty and would inflate a count of cells, so whole profiles are counted.
  p_dep: {unit: kW/m^3, bounds: [0, null], score: learned, cover: whole}
  deposited_power:
    derived: ../fixtures/ec-profile/derived.py:compute_deposited_power
    unit: kW
    bounds: [0, 1000]  # the launched power
    score: learned

training: {data: ../fixtures/ec-profile/train.nc, group: run}
calibration: {data: ../fixtures/ec-profile/calibration.nc, group: run}
splits:
  test:
    about: States of simulated discharges.
    data: ../fixtures/ec-profile/test.nc
    group: run
    coverage: exchangeable

domain:
  density: [0.1, 0.8]
  temperature: [1, 14]
  field: [2.6, 3.0]
  poloidal_angle: [0, 30]
  toroidal_angle: [0, 25]
