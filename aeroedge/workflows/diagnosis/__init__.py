"""The checks of `aeroedge doctor`. Each gives a Finding, or raises what went wrong."""
