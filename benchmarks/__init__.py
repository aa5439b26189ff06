"""Without this file, the package `benchmarks` that Opacus installs would hide this directory."""
