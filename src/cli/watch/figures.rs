//! Rates, times and shares, in few characters.

use crate::cli::output::size;

pub fn throughput(bytes_per_second: f64) -> String {
    format!("{}/s", size(bytes_per_second as u64))
}

pub fn count(count: f64) -> String {
    match count {
        0.0 => "0".into(),
        ..10.0 => format!("{count:.1}"),
        ..1e4 => format!("{count:.0}"),
        ..1e6 => format!("{:.0}k", count / 1e3),
        _ => format!("{:.1}M", count / 1e6),
    }
}

pub fn latency(milliseconds: Option<f64>) -> String {
    match milliseconds {
        None => "-".into(),
        Some(time @ ..1.0) => format!("{time:.2} ms"),
        Some(time @ ..1000.0) => format!("{} ms", count(time)),
        Some(time) => format!("{} s", count(time / 1000.0)),
    }
}

pub fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.01 { "under 1%".into() } else { format!("{:.0}%", share * 100.0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_stay_short() {
        assert_eq!([0.0, 0.52, 99.5, 12_345.0, 2.5e6].map(count), ["0", "0.5", "100", "12k", "2.5M"]);
        assert_eq!(
            [None, Some(0.031), Some(42.0), Some(6e4)].map(latency),
            ["-", "0.03 ms", "42 ms", "60 s"]
        );
        assert_eq!([0.0, 0.001, 0.5].map(percent), ["0%", "under 1%", "50%"]);
    }
}
