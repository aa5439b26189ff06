name: scattering
_target_: workloads.models.scattering.scattering
weights: null
