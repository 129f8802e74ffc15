"""The configuration of a run.

`files` reads the TOML, `settings` overrides single keys, and `load` validates the result against
`schema`. The rest of daqmill sees only the frozen `Config` that comes out.
"""
