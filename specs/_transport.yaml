# What all transport specs share. The leading underscore makes this a base, which is not run.
conformal: 1
labels: TGLF, SAT_RULE 2
inputs: [r_over_a, a_over_lte, a_over_lti, a_over_ln, ti_over_te, log10_nu_ee, q, s_hat]
outputs:
  Q_e: &flux {transform: signed-log, unit: gyro-Bohm}
  Q_i: *flux
  Gamma_e: *flux

splits:
  v1-test:
    about: States drawn evenly from the input box.
    coverage: exchangeable
    demonstrate: 0.85
    slices: {by: [r_over_a, a_over_lte, a_over_lti, q], min: 0.75}
  v2-random: {about: A second even draw from the box., coverage: exchangeable}
  # These two are drawn unlike the box, so nothing guarantees their coverage.
  v2-active: {about: Points where trial networks disagreed most., coverage: measured}
  v3-test:
    about: States along 20 held-out trajectories.
    where: {run: {min: 20, max: 39}}
    group: run
    coverage: measured
