//! Whole files, as users write them.

use std::fs;

use fanfs_layout::Destination;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

const BOTH_ROLES: &str = "\
name: node
secret_file: secret
admin: 10.0.0.1:9049
mds:
  listen: 10.0.0.1:2049
  store: store
  lease: 90s
  exports:
    - {path: /, clients: [10.0.0.0/16], access: rw}
  policies:
    - {path: /, copies: 1, stripe: 64MiB}
ds:
  listen: 10.0.0.1:2050
  join: [10.0.0.1:9049]
  drives:
    - nvme0
    - nvme1
";

/// A directory with a secret, a short secret, two drives and a link to the first.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("secret"), [b's'; 32]).unwrap();
        fs::write(home.path().join("short"), "too short\n").unwrap();
        for directory in ["nvme0/inner", "nvme1"] {
            fs::create_dir_all(home.path().join(directory)).unwrap();
        }
        std::os::unix::fs::symlink("nvme0", home.path().join("link")).unwrap();
        Self(home)
    }

    fn write(&self, text: impl AsRef<[u8]>) -> PathBuf {
        let file = self.0.path().join("node.yaml");
        fs::write(&file, text).unwrap();
        file
    }

    fn load(&self, text: impl AsRef<[u8]>) -> Result<Config, String> {
        Config::load_to_serve(&self.write(text)).map_err(|error| error.to_string())
    }
}

/// Checks that each faulty file is refused. Each case replaces a piece of [`BOTH_ROLES`], and gives the line and the
/// words of the message.
fn assert_faults(cases: &[(&str, &str, u32, &str)]) {
    let home = Home::new();
    let wrong = cases.iter().filter_map(|(old, new, line, words)| {
        let message = home.load(BOTH_ROLES.replacen(old, new, 1)).err().unwrap_or_default();
        let is_right = message.contains(&format!("node.yaml: line {line}: ")) && message.contains(words);
        (!is_right).then(|| format!("{new:?} gave {message:?}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn no_default_follows_the_address_that_moves_between_metadata_servers() {
    let home = Home::new();
    let shared = "secret_file: secret\nmds: {listen: 10.0.0.1, store: 'postgresql://me@db/fanfs'}\n";
    let config = home.load(format!("{shared}ds: {{drives: nvme0, join: mds-1}}")).unwrap();
    assert!(config.admin.ip().is_unspecified() && config.ds.unwrap().listen.ip().is_unspecified());
    assert!(home.load(format!("{shared}ds: {{drives: nvme0}}")).unwrap_err().contains("\"join\" is missing"));
}

#[test]
fn a_wrong_key_is_named_with_its_line_and_a_suggestion() {
    assert_faults(&[
        ("  lease:", "  laese:", 7, "did you mean `lease`?"),
        ("secret_file", "Secret-File", 2, "did you mean `secret_file`?"),
        ("access: rw", "no_root_squash: true", 9, "did you mean `root_squash: false`?"),
        ("  lease: 90s", "  zzz: 1", 7, "the keys here are listen, store"),
        ("  drives:", "drives:", 15, "it belongs under `ds`"),
        ("  lease: 90s", "  store: other", 7, "duplicate key \"store\""),
        ("stripe: 64MiB", "stripe:64MiB", 11, "a colon and a space"),
        ("  store: store\n", "", 4, "\"store\" is missing"),
        ("clients: [10.0.0.0/16], ", "", 9, "\"clients\" is missing"),
        ("  lease: 90s", "  \"\\e[2J\": 1", 7, "\"\\u{1b}[2J\""),
    ]);
}

#[test]
fn a_wrong_value_is_named_with_its_line_and_a_suggestion() {
    assert_faults(&[
        ("64MiB", "lots", 11, "stripe: \"lots\" is not a size"),
        ("64MiB", "3MiB", 11, "multiple of 2MiB"),
        ("90s", "90", 7, "did you mean 90s?"),
        ("90s", "2d", 7, "from 10s to 3600s"),
        ("90s", "", 7, "lease: no value"),
        ("lease: 90s", "cache: 512", 7, "with its unit"),
        ("name: node", "name: 1.10", 1, "put it in quotes"),
        ("name: node", r#"name: "two\nlines""#, 1, "cannot be a name"),
        ("10.0.0.1:2049", "10.0.0.300:2049", 5, "not an IP address"),
        ("10.0.0.1:2049", "[::1]:2049", 5, "in quotes"),
        ("10.0.0.0/16", "10.0.0.0/40", 9, "nor a network"),
        ("10.0.0.0/16", "*", 9, "0.0.0.0/0"),
        ("10.0.0.0/16", "", 9, "the list is empty"),
        ("access: rw", "access: write", 9, "one of ro, rw"),
        ("access: rw", "secure: maybe", 9, "true or false"),
        ("access: rw", "anonuid: -2", 9, "65534"),
        ("  policies:", "    - {path: /, clients: 10.0.0.0/16}\n  policies:", 10, "twice"),
        ("/, copies", "data, copies", 11, "did you mean \"/data\"?"),
        ("/, copies", "/data/*, copies", 11, "wildcard"),
        ("copies: 1", "copies: 0", 11, "not a number of copies"),
        ("copies: 1", "copies: 5", 11, "write 1 to 4"),
        ("copies: 1", "copies: 1, min_copies: 2", 11, "`min_copies` is above `copies`"),
        ("lease: 90s", "move_rate: 100", 7, "too slow"),
        ("lease: 90s", "scrub_every: 1M", 7, "minutes or months"),
        ("lease: 90s", "scrub_every: 1s", 7, "out of range"),
        ("10.0.0.1:2050", "0.0.0.0:2049", 13, "the same port"),
        ("admin: 10.0.0.1:9049", "admin: '[::]:2050'", 3, "the same port"),
        ("  drives:", "  advertise: 0.0.0.0\n  drives:", 15, "wildcard"),
        ("  drives:", "  advertise: [10.0.0.7, 10.0.0.7]\n  drives:", 15, "twice"),
        ("  drives:", "  engine: iouring\n  drives:", 15, "did you mean `io_uring`?"),
        (": 90s", ":\u{a0}90s", 7, "no-break space"),
        ("name", "```yaml\nname", 1, "Markdown"),
        ("  lease", "\tlease", 7, "not tabs"),
    ]);
}

#[test]
fn a_slip_is_refused_with_its_cause_and_the_spelling_to_use() {
    let cold = "  buckets: {cold: {url: 's3://b'}}\n  policies:\n    - {tier: Cold";
    assert_faults(&[
        ("lease: 90s", "move_rate: 2Gb/s", 7, "238MiB/s for that many bits"),
        ("lease: 90s", "move_rate: 10Gbit", 7, "1192MiB/s for that many bits"),
        ("lease: 90s", "cache: 1,5 GiB", 7, "\"1.5 GiB\""),
        ("lease: 90s", "scrub_every: Never", 7, "write `never`"),
        ("lease: 90s", "scrub_every: off", 7, "write `never`"),
        ("lease: 90s", "rebuild_after: never", 7, "cannot be turned off"),
        ("copies: 1", "tier: Default", 11, "write `default`"),
        ("  drives:", "  tier: DEFAULT\n  drives:", 15, "write `default`"),
        ("  policies:\n    - {path: /", cold, 12, "write `cold`"),
        ("copies: 1", "tier: off", 11, "is a switch"),
        ("copies: 1", "tier: 1TiB", 11, "is a size"),
        ("copies: 1", "cache: Default", 11, "write `default`"),
        ("copies: 1", "cache: off", 11, "write `none`"),
        ("copies: 1", "cache: false", 11, "write `none`"),
        ("copies: 1", "cache: None", 11, "write `none`"),
        ("copies: 1", "cache: 0", 11, "write `none`"),
        ("copies: 1", "cache: yes", 11, "a switch, not a tier"),
        ("copies: 1", "cache: 100GiB", 11, "a size, not a tier"),
        ("copies: 1", "cache: 1.5 T", 11, "a size, not a tier"),
        ("10.0.0.0/16", "10.0.0.5/16", 9, "write 10.0.0.0/16"),
        ("10.0.0.0/16", "0.0.0.0", 9, "write 0.0.0.0/0"),
        ("  drives:", "  local_clients: 10.0.0.5/24\n  drives:", 15, "write 10.0.0.0/24"),
    ]);
}

#[test]
fn a_declared_bucket_and_a_tier_that_is_no_slip_keep_their_names() {
    let rules = ["{path: /, tier: Off, cache: 1}", "{path: /, tier: 100g, cache: GPU}", "{path: /, tier: 0}"];
    let buckets = "{Off: {url: 's3://b'}}";
    let text =
        format!("secret_file: s\nmds: {{store: s, buckets: {buckets}, policies: [{}]}}", rules.join(", "));
    let read = Config::load_policies(&Home::new().write(text)).unwrap();
    assert_eq!(read.iter().map(Rule::to_string).collect::<Vec<_>>(), rules);
}

#[test]
fn text_in_another_encoding_is_refused_at_its_line() {
    let message = Home::new().load(b"name: a\n# gr\xf6\xdfe\n").unwrap_err();
    assert!(message.contains("line 2: the text is not valid UTF-8"), "{message}");
}

#[test]
fn what_is_not_built_is_refused() {
    let refused = "not supported yet";
    assert_faults(&[
        ("lease: 90s", "volume: scratch", 7, refused),
        ("lease: 90s", "at: /scratch", 7, refused),
    ]);
}

#[test]
fn a_wrong_tier_or_bucket_is_named_with_its_line() {
    let policy = "  policies:\n    - {path: /, copies: 1";
    assert_faults(&[
        ("lease: 90s", "buckets: [cold]", 7, "names with their settings"),
        ("lease: 90s", "buckets: {default: {url: 's3://b'}}", 7, "drives that have no tier"),
        ("lease: 90s", "buckets: {\"\\e\": {url: 's3://b'}}", 7, "cannot name a tier"),
        ("lease: 90s", "buckets: {cold: {endpoint: 'http://s3'}}", 7, "\"url\" is missing"),
        ("lease: 90s", "buckets: {cold: {url: 'https://b/p'}}", 7, "does not start with s3://"),
        ("lease: 90s", "buckets: {cold: {url: 's3:///p'}}", 7, "does not name a bucket"),
        ("lease: 90s", "buckets: {cold: {url: 's3://b/../p'}}", 7, "not a plain path"),
        ("lease: 90s", "buckets: {cold: {url: 's3://key:word@b'}}", 7, "keys do not go"),
        (
            "lease: 90s",
            "buckets: {cold: {url: 's3://b', endpoint: 's3.example.org:9000'}}",
            7,
            "URL of a server",
        ),
        (
            policy,
            "  buckets: {cold: {url: 's3://b'}}\n  policies:\n    - {path: /, cache: cold",
            12,
            "is a bucket",
        ),
        (
            "ds:\n  listen: 10.0.0.1:2050",
            "  buckets: {cold: {url: 's3://b'}}\nds:\n  tier: cold",
            14,
            "is a bucket",
        ),
        ("copies: 1", "tier: 's3://b'", 11, "under `mds.buckets`"),
        ("copies: 1", "write: locally", 11, "did you mean `local`?"),
    ]);
}

#[test]
fn a_wrong_condition_is_named_with_its_line() {
    let stripe = "stripe: 64MiB";
    assert_faults(&[
        (stripe, "name: *.pt", 11, "put the pattern in quotes"),
        (stripe, "name: 'a/*.pt'", 11, "has a slash"),
        (stripe, "name: '[a'", 11, "not a pattern"),
        (stripe, "name: “*.pt”", 11, "curly quotes"),
        (stripe, "name: '*.tmp, *.log'", 11, "write a list"),
        ("/, copies", "/scratch}\n    - {copies", 11, "sets nothing"),
        (stripe, "name: []", 11, "the list is empty"),
        (stripe, "owner: alice", 11, "`id NAME`"),
        (stripe, "tag: 'hot,big'", 11, "a list such as"),
        (stripe, "tags: hot", 11, "did you mean `tag`?"),
        (stripe, "min_size: 2G, max_size: 1G", 11, "above `max_size`"),
        (stripe, "idle_for: 30", 11, "no unit"),
        (stripe, "idle_for: 0s", 11, "out of range"),
        (stripe, "idle_for: 6M", 11, "minutes or months"),
        (stripe, "tier: none", 11, "cannot name a tier"),
        ("copies: 1", "min_size: 1GiB", 11, "stripe: it is needed before"),
        ("copies: 1, stripe: 64MiB", "tag: hot", 11, "sets nothing"),
    ]);
}

#[test]
fn a_rule_is_shown_as_it_is_written() {
    let rules = [
        "{path: /, stripe: 2MiB, copies: 3, min_copies: 2, write: local, tier: bulk}",
        r#"{path: /a/b, name: ["*.pt", "x?"], min_size: 1025B, max_size: 3TiB, write: durable, cache: gpu}"#,
        r#"{owner: [0, 7], group: 8, tag: "hot", idle_for: 30d, tier: cold, cache: none}"#,
    ];
    let buckets = "{cold: {url: 's3://b/p/', endpoint: 'http://10.0.0.9:9000/'}}";
    let home = Home::new();
    let text = format!(
        "secret_file: absent\nmds: {{store: s, buckets: {buckets}, policies: [{}]}}",
        rules.join(", ")
    );
    let read = Config::load_policies(&home.write(&text)).unwrap();
    assert_eq!(read.iter().map(Rule::to_string).collect::<Vec<_>>(), rules);
    let (cold, bulk) = (Tier("cold".into()), Tier("bulk".into()));
    let bucket = Bucket { endpoint: Some("http://10.0.0.9:9000".into()), ..Bucket::at("s3://b/p") };
    assert_eq!(home.load(text.replace("absent", "secret")).unwrap().mds.unwrap().buckets[&cold], bucket);
    let destinations: Vec<_> = read.into_iter().filter_map(|rule| rule.destination).collect();
    assert_eq!(destinations, [Destination::Drives(bulk), Destination::Bucket(cold)]);
}

#[test]
fn an_unusable_path_is_named_with_its_line() {
    assert_faults(&[
        (": secret", ": absent", 2, "No such file"),
        (": secret", ": short", 2, "32 bytes or more"),
        (": store", ": absent/store", 6, "absent\" does not exist"),
        (": store", ": secret", 6, "not a directory"),
        ("nvme1", "absent", 17, "mount the drive"),
        ("nvme1", "secret", 17, "not a directory"),
        ("nvme1", "./nvme0/", 17, "the same drive"),
        ("nvme1", "link", 17, "the same drive"),
        ("nvme1", "nvme0/inner", 17, "one lies in the other"),
        (": store", ": nvme1", 17, "the store"),
    ]);
}

#[test]
fn a_command_needs_neither_drives_nor_store() {
    let home = Home::new();
    let file = home.write(BOTH_ROLES.replace("nvme", "absent").replace(": store", ": absent/store"));
    assert_eq!(Config::load(&file).unwrap().ds.unwrap().drives[0], home.0.path().join("absent0"));
}

#[test]
fn a_file_without_settings_says_so() {
    let home = Home::new();
    for (text, words) in [("", "empty"), ("# nothing\n", "empty"), ("words", "pairs"), ("name: a", "no role")]
    {
        let message = home.load(text).unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_form_of_the_file_does_not_change_its_meaning() {
    let home = Home::new();
    let json = r#"{"name": "node", "secret_file": "secret", "admin": "10.0.0.1:9049",
        "mds": {"listen": "10.0.0.1:2049", "store": "store", "volume": "root", "at": "/",
            "exports": [{"path": "/", "clients": ["10.0.0.0/16"], "access": "rw", "root_squash": true}],
            "policies": [{"path": "/", "copies": 1, "stripe": 67108864}]},
        "ds": {"tier": "default", "drives": ["nvme0", "nvme1"]}}"#;
    let forms: [Vec<u8>; _] = [
        json.into(),
        format!("\u{feff}{}", BOTH_ROLES.replace('\n', "\r\n")).into(),
        format!("\u{feff}{BOTH_ROLES}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{BOTH_ROLES}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        BOTH_ROLES.replace("64MiB", "64 mib").replace("90s", "1m 30s").replace("rw", "RW").into(),
        BOTH_ROLES.replace("[10.0.0.1:9049]", "10.0.0.1").replace(":2049", "").into(),
    ];
    let meaning = |text: &[u8]| format!("{:?}", home.load(text).unwrap());
    for form in forms {
        assert_eq!(meaning(&form), meaning(BOTH_ROLES.as_bytes()));
    }
}

#[test]
fn a_name_is_text_even_if_it_looks_like_something_else() {
    let home = Home::new();
    for name in ["007", "no", "12", "größe 节点"] {
        assert_eq!(home.load(BOTH_ROLES.replace("node", name)).unwrap().name, name);
    }
}

#[test]
fn by_default_nothing_leaves_the_machine() {
    let config = Home::new().load("secret_file: secret\nmds: {store: store}\nds: {drives: nvme0}").unwrap();
    let (mds, ds) = (config.mds.unwrap(), config.ds.unwrap());
    let addresses = [mds.listen, ds.listen, config.admin].map(|address| address.to_string());
    assert_eq!(addresses, ["127.0.0.1:2049", "127.0.0.1:2050", "127.0.0.1:9049"]);
    assert_eq!(ds.join, ["127.0.0.1:9049"]);
    assert_eq!((mds.lease.as_secs(), mds.cache_bytes, ds.engine), (90, 2 << 30, Engine::Auto));
    let [export] = mds.exports.as_slice() else { panic!("one export") };
    assert_eq!((export.clients.as_slice(), export.access), (&schema::LOOPBACK[..], Access::ReadWrite));
}

#[test]
fn export_options_default_as_in_exports_5() {
    let home = Home::new();
    let read = |options| {
        let export =
            home.load(BOTH_ROLES.replace(", access: rw", options)).unwrap().mds.unwrap().exports.remove(0);
        (export.access, export.squash, export.anonuid, export.anongid, export.secure)
    };
    assert_eq!(read(""), (Access::ReadOnly, Squash::Root, 65534, 65534, true));
    assert_eq!(
        read(", root_squash: no, secure: False"),
        (Access::ReadOnly, Squash::None, 65534, 65534, false)
    );
    assert_eq!(
        read(", all_squash: true, anonuid: 7, anongid: 8"),
        (Access::ReadOnly, Squash::All, 7, 8, true)
    );
}

#[test]
fn the_examples_load() {
    let home = Home::new();
    let roles = |text: &str| {
        let local = text.replace("/etc/fanfs/", "").replace("/var/lib/", "").replace("/nvme", "nvme");
        let config = home.load(local).unwrap();
        (config.mds.is_some(), config.ds.is_some())
    };
    assert_eq!(roles(include_str!("../../config/single-machine.yaml")), (true, true));
    assert_eq!(roles(include_str!("../../config/metadata-server.yaml")), (true, false));
    assert_eq!(roles(include_str!("../../config/shared-store.yaml")), (true, false));
    assert_eq!(roles(include_str!("../../config/data-server.yaml")), (false, true));
}

#[test]
fn endless_nesting_and_endless_files_are_refused() {
    let home = Home::new();
    for text in ["[".repeat(100_000), "- ".repeat(100_000), "a: &a [*a]".to_owned()] {
        assert!(home.load(text).unwrap_err().contains("not valid YAML"));
    }
    assert!(Config::load(Path::new("/dev/zero")).unwrap_err().to_string().contains("larger than"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_text_gives_a_configuration_or_a_printable_fault(
        edits in prop::collection::vec((0..BOTH_ROLES.len(), "[ -~\t\n\r\u{1b}é]{0,4}"), 1..4),
    ) {
        let mut pieces: Vec<_> = BOTH_ROLES.chars().map(String::from).collect();
        for (at, piece) in edits {
            pieces[at] = piece;
        }
        let secret = |_: &Path| Ok(Secret::from_text(&[b's'; 32]).unwrap());
        if let Err(fault) = schema::read(&pieces.concat(), Path::new("/"), secret) {
            let message = fault.to_string();
            prop_assert_eq!(message.matches(char::is_control).collect::<String>(), "\n", "{}", message);
        }
    }
}
