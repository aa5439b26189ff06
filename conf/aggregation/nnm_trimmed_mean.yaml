name: nnm_trimmed_mean
_target_: strategies.robust_rules.NNMTrimmedMean
fraction: 0.2
bad_count: null
