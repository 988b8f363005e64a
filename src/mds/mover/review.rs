//! Moved to `policy`.
