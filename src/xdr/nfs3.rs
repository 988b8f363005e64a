//! NFSv3 (RFC 1813).
