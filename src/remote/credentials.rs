//! A bucket's own region and keys, from the files that AWS's tools use. No message shows what is in one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};

use fanfs_control::{Account, RemoteFault};

const FILE_BYTES_MAX: u64 = 1 << 20;
const DEFAULT_PROFILE: &str = "default";
/// What a profile may set, by its key and the variable that means the same.
const SETTINGS: [(&str, &str); 5] = [
    ("aws_access_key_id", "AWS_ACCESS_KEY_ID"),
    ("aws_secret_access_key", "AWS_SECRET_ACCESS_KEY"),
    ("aws_session_token", "AWS_SESSION_TOKEN"),
    ("aws_skip_signature", "AWS_SKIP_SIGNATURE"),
    ("region", "AWS_REGION"),
];
/// The beginnings of the variables that say who the caller is. They do not mix with a profile.
const IDENTITY_VARIABLES: [&str; 9] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_TOKEN",
    "AWS_WEB_IDENTITY_",
    "AWS_ROLE_",
    "AWS_CONTAINER_",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_SKIP_SIGNATURE",
];

/// `AWS_*` variables, and `HOME`.
pub type Variables = BTreeMap<String, String>;

/// Whether any variable names credentials. Without one, object_store would ask the instance metadata service of its own
/// accord.
pub fn names_credentials(variables: &Variables) -> bool {
    let has = |name: &str| variables.contains_key(name);
    let is = |name: &str, value| variables.get(name).is_some_and(|found| found.eq_ignore_ascii_case(value));
    has("AWS_ACCESS_KEY_ID")
        || has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN")
        || has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        || has("AWS_CONTAINER_CREDENTIALS_FULL_URI") && has("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
        || is("AWS_EC2_METADATA_DISABLED", "false")
        || is("AWS_SKIP_SIGNATURE", "true")
}

/// The process's variables, with those of `account` in their place. It never falls back on the process's keys.
pub fn variables_for(account: &Account, environment: &Variables) -> Result<Variables, RemoteFault> {
    let mut variables = environment.clone();
    let profile = match (&account.profile, &account.credentials_file) {
        (Some(profile), _) => Some(profile.as_str()),
        (None, Some(_)) => Some(DEFAULT_PROFILE),
        (None, None) => {
            environment.get("AWS_PROFILE").filter(|_| !names_credentials(environment)).map(|it| &it[..])
        }
    };
    if let Some(profile) = profile {
        variables.retain(|name, _| !IDENTITY_VARIABLES.iter().any(|start| name.starts_with(start)));
        let files =
            account.credentials_file.clone().map_or_else(|| usual_files(environment), |file| vec![file]);
        for file in &files {
            match read(file) {
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound && account.credentials_file.is_none() => {}
                Err(error) => return Err(RemoteFault::away(format!("cannot read {file:?}: {error}"))),
                Ok(text) => variables.extend(settings(&text, profile)),
            }
        }
        if !names_credentials(&variables) {
            return Err(RemoteFault::away(format!(
                "the profile {profile:?} has no aws_access_key_id in {files:?}"
            )));
        }
    }
    if let Some(region) = &account.region {
        variables.insert("AWS_REGION".into(), region.clone());
    }
    if variables.contains_key("AWS_REGION") {
        variables.remove("AWS_DEFAULT_REGION");
    }
    Ok(variables)
}

/// The files in which AWS's tools look for a profile. The later one wins.
fn usual_files(environment: &Variables) -> Vec<String> {
    let place = |(variable, name): (&str, &str)| {
        environment
            .get(variable)
            .cloned()
            .or_else(|| Some(format!("{}/.aws/{name}", environment.get("HOME")?)))
    };
    [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
        .into_iter()
        .filter_map(place)
        .collect()
}

fn read(path: &str) -> io::Result<String> {
    // Opening a FIFO would wait for its writer.
    if !std::fs::metadata(path).map(|status| status.is_file() && status.len() <= FILE_BYTES_MAX)? {
        return Err(io::Error::other("it is not a regular file of at most 1 MiB"));
    }
    io::read_to_string(File::open(path)?.take(FILE_BYTES_MAX))
}

/// The variables that a profile sets. Lines before the first section are the default profile's, so a file of
/// `AWS_*` variables will do too.
fn settings(text: &str, profile: &str) -> Variables {
    let (mut section, mut found) = (DEFAULT_PROFILE, Variables::new());
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            section = name.trim().strip_prefix("profile ").unwrap_or(name).trim();
        } else if let Some((key, value)) = line.split_once('=').filter(|_| section == profile) {
            let (key, value) = (key.trim(), value.trim());
            let setting =
                SETTINGS.iter().find(|(name, variable)| key.eq_ignore_ascii_case(name) || key == *variable);
            found.extend(
                setting.filter(|_| !value.is_empty()).map(|&(_, variable)| (variable.into(), value.into())),
            );
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    #[test]
    fn a_profile_takes_the_place_of_the_environments_keys_and_a_region_that_of_both() {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(".aws")).unwrap();
        fs::write(home.path().join(".aws/config"), "[profile cold]\nregion = eu-west-1\n").unwrap();
        let keys =
            "[default]\naws_access_key_id = A\n[ cold ]\n# aws_session_token = old\naws_access_key_id=B\r\n";
        fs::write(home.path().join(".aws/credentials"), keys).unwrap();
        let home = ("HOME", home.path().to_str().unwrap());
        let environment = variables(&[
            home,
            ("AWS_ACCESS_KEY_ID", "E"),
            ("AWS_SESSION_TOKEN", "T"),
            ("AWS_REGION", "us-east-2"),
        ]);
        let mut account = Account::default();
        assert_eq!(variables_for(&account, &environment).unwrap(), environment);
        account.profile = Some("cold".into());
        for region in ["eu-west-1", "ap-south-1"] {
            let wanted = variables(&[home, ("AWS_ACCESS_KEY_ID", "B"), ("AWS_REGION", region)]);
            assert_eq!(variables_for(&account, &environment).unwrap(), wanted);
            account.region = Some("ap-south-1".into());
        }
    }

    #[test]
    fn missing_keys_are_an_error_that_shows_nothing_of_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "AWS_ACCESS_KEY_ID=hidden\n[other]\nhidden\n").unwrap();
        let (environment, path) = (variables(&[("AWS_ACCESS_KEY_ID", "E")]), file.path().to_str().unwrap());
        let account = |path: &str, profile: Option<&str>| Account {
            region: None,
            profile: profile.map(Into::into),
            credentials_file: Some(path.into()),
        };
        assert_eq!(variables_for(&account(path, None), &environment).unwrap()["AWS_ACCESS_KEY_ID"], "hidden");
        for account in [account(path, Some("other")), account("/missing", None), account("/", None)] {
            let fault = variables_for(&account, &environment).unwrap_err().to_string();
            assert!(
                fault.contains(&account.credentials_file.unwrap()) && !fault.contains("hidden"),
                "{fault}"
            );
        }
    }
}
