//! What a client says of its software in EXCHANGE_ID, where that decides what is safe.

use std::fmt::Debug;

/// The oldest Linux that is known to retry a page within the flush that met the change of route.
const LINUX_THAT_RETRIES: (u32, u32) = (6, 1);

/// What a client does with a flush for which it gets no layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fallback {
    /// The client sends all of the request to this server.
    #[default]
    Whole,
    /// Linux 5.10 leaves the first page dirty, and `close` succeeds without it (`ff_layout_pg_init_write` fails that
    /// page with EAGAIN, and `nfs_writepages` makes one pass). Such a client must get a layout or an error.
    LeavesPage,
}

impl Fallback {
    /// Linux's `name` is that of `uname -srvm`.
    pub fn of_implementation(name: &[u8]) -> Self {
        let version = || {
            let name = String::from_utf8_lossy(name);
            let mut numbers = name.strip_prefix("Linux ")?.split(|it: char| !it.is_ascii_digit());
            Some((numbers.next()?.parse::<u32>().ok()?, numbers.next()?.parse::<u32>().ok()?))
        };
        if version().is_some_and(|it| it < LINUX_THAT_RETRIES) { Self::LeavesPage } else { Self::Whole }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_older_linux_leaves_a_page() {
        for name in
            ["Linux 5.10.0-32-amd64 #1 SMP Debian x86_64", "Linux 4.18.0-553.el8_10.x86_64", "Linux 6.0.1"]
        {
            assert_eq!(Fallback::of_implementation(name.as_bytes()), Fallback::LeavesPage, "{name}");
        }
        for name in [
            "Linux 6.1.0-26-amd64 #1 SMP",
            "Linux 7.3+deb13-amd64",
            "Linux 10.0",
            "Linux ",
            "FreeBSD 5.1",
            "",
        ] {
            assert_eq!(Fallback::of_implementation(name.as_bytes()), Fallback::Whole, "{name}");
        }
    }
}
