//! NFSv4.1 and 4.2.
