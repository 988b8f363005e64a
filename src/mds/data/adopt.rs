//! Giving an imported file its segments, whose bytes stay in the source.
