ignored:
  # Distributions delete superseded packages, so an apt version pin soon breaks the build.
  - DL3008
