name: median
_target_: strategies.robust_rules.Median
fraction: 0.2
bad_count: null
