//! Parsers for single values, as people type them. Text that could mean two things is refused.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use fanfs_layout::NamespacePath;
use ipnet::IpNet;

use super::error::{Fault, nearest, quoted};

const NAME_BYTES_MAX: usize = 253;
const IPV4_MAPPED_PREFIX_BITS: u8 = 96;

pub fn boolean(text: &str) -> Result<bool, Fault> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(Fault::new(format!("{} is neither true nor false", quoted(text)), "write true or false")),
    }
}

/// Whether `text` is one of the words with which people turn something off.
pub fn means_off(text: &str) -> bool {
    let words = ["off", "no", "false", "none", "never", "null", "nil", "disable", "disabled"];
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Parses a user or group id.
pub fn id(text: &str) -> Result<u32, Fault> {
    // chown takes the largest value to mean "unchanged".
    text.parse().ok().filter(|&id| id != u32::MAX).ok_or_else(|| {
        Fault::new(format!("{} is not a numeric id", quoted(text)), "write a number; 65534 is `nobody`")
    })
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, Fault> {
    let word = text.to_ascii_lowercase().replace('-', "_");
    choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let suggestion = match nearest(text, names.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("write one of {}", names.join(", ")),
        };
        Fault::new(format!("unknown value {}", quoted(text)), suggestion)
    })
}

pub fn is_word_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "-_.".contains(letter)
}

fn is_host_name(text: &str) -> bool {
    (1..=NAME_BYTES_MAX).contains(&text.len()) && !text.starts_with('-') && text.chars().all(is_word_letter)
}

pub fn node_name(text: &str) -> Result<String, Fault> {
    let is_fit = (1..=NAME_BYTES_MAX).contains(&text.len()) && !text.contains(char::is_control);
    is_fit.then(|| text.to_owned()).ok_or_else(|| {
        Fault::new(
            format!("{} cannot be a name", quoted(text)),
            format!("write one line of at most {NAME_BYTES_MAX} bytes"),
        )
    })
}

pub fn namespace_path(text: &str) -> Result<NamespacePath, Fault> {
    let fault = |cause, suggestion: &str| Fault::new(format!("{} {cause}", quoted(text)), suggestion);
    if !text.starts_with('/') {
        return Err(fault(
            "does not start at the root",
            &format!("did you mean {}?", quoted(&format!("/{text}"))),
        ));
    }
    if text.contains('*') {
        return Err(fault("has a wildcard", "name a directory; the path covers everything below it"));
    }
    NamespacePath::parse(text.as_bytes())
        .ok_or_else(|| fault("has a `..` or a NUL", "write the plain path from the root, as in /projects/a"))
}

/// Splits `host`, `host:port`, `[host]`, `[host]:port` or a bare IPv6 address.
fn host_and_port(text: &str, default_port: u16) -> Result<(&str, u16), Fault> {
    if text.contains('/') {
        let suggestion = format!("write only a host and a port, as in 10.0.0.1:{default_port}");
        return Err(Fault::new(format!("{} is not an address", quoted(text)), suggestion));
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let fault =
                || Fault::new(format!("{} is not a port", quoted(port)), "write a number from 1 to 65535");
            (host, port.parse().ok().filter(|&port| port != 0).ok_or_else(fault)?)
        }
        _ => (text, default_port),
    };
    Ok((host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    if host.eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

/// Parses an IP address, with or without a port.
pub fn socket_address(text: &str, default_port: u16) -> Result<SocketAddr, Fault> {
    let (host, port) = host_and_port(text, default_port)?;
    ip_address(host).map(|address| SocketAddr::new(address, port)).ok_or_else(|| {
        Fault::new(
            format!("{} is not an IP address", quoted(text)),
            format!("write one as in 10.0.0.1:{default_port} or \"[fd00::1]:{default_port}\""),
        )
    })
}

/// Parses another server's address or host name into `host:port`.
pub fn peer(text: &str, default_port: u16) -> Result<String, Fault> {
    let (host, port) = host_and_port(text, default_port)?;
    if let Some(address) = ip_address(host) {
        return Ok(SocketAddr::new(address, port).to_string());
    }
    // Without a letter it is a mistyped address, which the resolver might read as another one.
    if is_host_name(host) && host.contains(char::is_alphabetic) {
        return Ok(format!("{host}:{port}"));
    }
    Err(Fault::new(
        format!("{} is neither an IP address nor a host name", quoted(text)),
        format!("write a list, as in [10.0.0.1:{default_port}, mds.example.org:{default_port}]"),
    ))
}

/// Parses an address, or a network with a prefix length or a netmask as in exports(5).
pub fn network(text: &str) -> Result<IpNet, Fault> {
    let parsed = match text.split_once('/') {
        None => ip_address(text).map(IpNet::from),
        Some((address, mask)) => address.parse().ok().and_then(|address| match mask.parse() {
            Ok(length) => IpNet::new(address, length).ok(),
            Err(_) => IpNet::with_netmask(address, mask.parse().ok()?).ok(),
        }),
    };
    let network = parsed.ok_or_else(|| {
        let suggestion = match text {
            "*" => "write 0.0.0.0/0 for every IPv4 client, and \"::/0\" for every IPv6 client",
            _ => "write each as in 10.0.0.7, 10.0.0.0/16 or fd00::/64; host names are not looked up",
        };
        Fault::new(format!("{} is neither an IP address nor a network", quoted(text)), suggestion)
    })?;
    let fault = |cause, suggestion: String| Err(Fault::new(format!("{} {cause}", quoted(text)), suggestion));
    let address = network.addr();
    if address.is_unspecified() && network.prefix_len() == network.max_prefix_len() {
        let every = if address.is_ipv4() { "0.0.0.0/0 for every IPv4" } else { "\"::/0\" for every IPv6" };
        return fault("is one address, which no client has", format!("write {every} client"));
    }
    if network != network.trunc() {
        let suggestion =
            format!("write {} for the whole network, or {address} for one host", network.trunc());
        return fault("is a host's address with a network's prefix", suggestion);
    }
    // Clients are known by their IPv4 addresses, also on an IPv6 socket.
    if address != address.to_canonical() {
        let length = network.prefix_len() - IPV4_MAPPED_PREFIX_BITS;
        return fault(
            "is an IPv4 network in IPv6 form",
            format!("write {}/{length}", address.to_canonical()),
        );
    }
    Ok(network)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_leave_out_its_port() {
        for (text, meaning) in [
            ("10.0.0.1", "10.0.0.1:2049"),
            ("10.0.0.1:7", "10.0.0.1:7"),
            ("localhost:7", "127.0.0.1:7"),
            ("::", "[::]:2049"),
            ("[fd00::1]", "[fd00::1]:2049"),
            ("[fd00::1]:7", "[fd00::1]:7"),
        ] {
            assert_eq!(socket_address(text, 2049).unwrap().to_string(), meaning);
            assert_eq!(peer(text, 2049).unwrap(), meaning);
        }
        assert_eq!(peer("mds.example.org", 9049).unwrap(), "mds.example.org:9049");
        for text in ["10.0.0.256", "10.0.1", "10.0.0.1:0", "10.0.0.1:65536", ":7", "7", "http://a:7", "a, b"]
        {
            assert!(socket_address(text, 2049).is_err() && peer(text, 2049).is_err(), "{text}");
        }
    }

    #[test]
    fn clients_are_written_as_in_exports() {
        for (text, meaning) in [
            ("10.0.0.7", "10.0.0.7/32"),
            ("10.0.0.7/32", "10.0.0.7/32"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("::/0", "::/0"),
            ("10.0.0.0/255.255.0.0", "10.0.0.0/16"),
            ("::ffff:10.0.0.7", "10.0.0.7/32"),
            ("fd00::/64", "fd00::/64"),
        ] {
            assert_eq!(network(text).unwrap().to_string(), meaning);
        }
        for text in ["*", "10.0.0.0/33", "10.0.0.0/", "10.0.0.0/255.0.255.0", "10.0/16", "gpu-07"] {
            assert!(network(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_network_that_admits_more_or_fewer_than_it_seems_to_is_refused() {
        for (text, words) in [
            ("10.0.0.5/16", "10.0.0.0/16 for the whole network, or 10.0.0.5 for one host"),
            ("10.0.1.0/255.255.0.0", "10.0.0.0/16 for the whole"),
            ("fd00::5/64", "fd00::/64 for the whole network, or fd00::5 for"),
            ("0.0.0.0", "0.0.0.0/0"),
            ("0.0.0.0/32", "0.0.0.0/0"),
            ("::", "::/0"),
            ("::ffff:10.0.0.0/112", "write 10.0.0.0/16"),
        ] {
            let message = network(text).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
