conformal: 1
use: Electron-cyclotron heating of an ITER-like plasma, for steering the launcher in coupled runs.
labels: raytrax 0.6, one ray at its default tolerances

model:
  onnx: ../fixtures/ec/model.onnx
inputs:
  density: {unit: 1e20/m^3}
  temperature: {unit: keV}
  field: {unit: T}
  poloidal_angle: {unit: degrees}
  toroidal_angle: {unit: degrees}
outputs:
  rho_centre: {bounds: [0, 1]}
  rho_width: {bounds: [0, 0.5]}
  # Errors shrink steadily as absorption approaches 1, so the width must follow the state.
  absorbed_fraction: {bounds: [0, 1], score: learned}
  r_centre: {unit: m, bounds: [4.2, 8.2]}
  z_centre: {unit: m, bounds: [-3.4, 3.4]}
  n_parallel: {bounds: [0, 1]}

guard:
  python: ../fixtures/ec/guard.py:accepts
  # No `min_served`: it applies to every run, and run 477 absorbs too little to be served at all.
  fallback: {python: ../fixtures/ec/fallback.py:predict}

training: {data: ../fixtures/ec/train.csv, group: run}
calibration: {data: ../fixtures/ec/calibration.csv, group: run}
splits:
  test:
    about: Whole simulated discharges, from ramp-up to ramp-down.
    data: ../fixtures/ec/test.csv
    group: run
    coverage: exchangeable

domain:
  density: [0.1, 0.8]
  temperature: [1, 14]
  field: [2.6, 3.0]
  poloidal_angle: [0, 30]
  toroidal_angle: [0, 25]
# The half-widths are at the ray tracer's noise level, and the physics itself moves by many of
# them over 1% of the domain. So this claim is about jumps, not slopes.
robustness: {radius: 1e-4, max_change: 1.0}
prove: [bounds, robustness]

closed_loop:
  python: ../fixtures/ec/steering.py:simulate
  reference: ../fixtures/ec/steering-reference.json
  tolerances: {poloidal_angle: 0.5, delivered_energy: 8, rms_tracking_error: 0.005}
