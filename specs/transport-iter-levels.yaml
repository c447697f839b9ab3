extends: _iter.yaml
use: Core turbulent fluxes of an ITER-like plasma at three confidence levels, with an upper bound on Q_e.

confidence: [0.9, 0.68, 0.95]
outputs:
  Q_e: {tails: upper}
  Q_i: {tails: equal}
  Gamma_e: {tails: equal}
