name: trimmed_mean
_target_: strategies.robust_rules.TrimmedMean
fraction: 0.2
bad_count: null
