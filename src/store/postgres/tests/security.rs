//! TLS, passwords and client certificates.

use super::*;

#[test]
fn a_url_gets_the_protection_that_it_asks_for_or_fails() {
    let database = Database::new();
    let (address, home) = (database.address, database.home().to_str().unwrap());
    let attempt = |url: String| match campaign(&url, Rival::Command) {
        Ok(lease) => {
            wait(lease.release());
            "connected".to_owned()
        }
        Err(error) => error.to_string(),
    };
    let outcome = attempt(format!("{}?sslmode=require", database.url()));
    assert!(outcome.contains("does not support TLS"), "{outcome}");

    let leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
    database.certify("ca", "");
    database.certify("stranger", "");
    database.certify("server", &format!("{leaf} -addext subjectAltName=IP:{}", address.ip()));
    database.certify("holder", leaf);
    database.sql("ALTER ROLE fanfs PASSWORD 'p@ss'; CREATE ROLE holder LOGIN IN ROLE fanfs");
    let files = [("ssl_ca_file", "ca.crt"), ("ssl_cert_file", "server.crt"), ("ssl_key_file", "server.key")];
    for (setting, file) in files {
        database.sql(&format!("ALTER SYSTEM SET {setting} = '{home}/{file}'"));
    }
    database.sql("ALTER SYSTEM SET ssl = on");
    let rules = "local all all trust\nhostssl all holder all cert\nhostssl all all all scram-sha-256\n";
    std::fs::write(database.home().join("data/pg_hba.conf"), rules).unwrap();
    database.crash();
    database.start();

    let (misnamed, socket) = (relay::Relay::to(&database), home.replace('/', "%2F"));
    let other_name = misnamed.url.split(['@', '/']).nth(3).unwrap();
    let (user, verified) = ("fanfs:p%40ss", format!("sslmode=verify-full&sslrootcert={home}/ca.crt"));
    for (url, words) in [
        (format!("{user}@{address}/postgres"), "connected"),
        (format!("{user}@{address}/postgres?{verified}"), "connected"),
        (
            format!(
                "holder@{address}/postgres?{verified}&sslcert={home}/holder.crt&sslkey={home}/holder.key"
            ),
            "connected",
        ),
        (format!("fanfs@{socket}:{}/postgres", address.port()), "connected"),
        (format!("holder@{address}/postgres?{verified}"), "client certificate"),
        (format!("{user}@{other_name}/postgres?{verified}"), "not valid for name"),
        (
            format!("{user}@{address}/postgres?sslmode=require&sslrootcert={home}/stranger.crt"),
            "UnknownIssuer",
        ),
        (format!("{user}@{address}/postgres?sslmode=disable"), "no encryption"),
        (format!("fanfs:wrong@{address}/postgres"), "password authentication failed"),
    ] {
        let outcome = attempt(format!("postgresql://{url}"));
        assert!(outcome.contains(words) && !outcome.contains("p@ss"), "{url}: {outcome}");
    }
}

#[test]
fn certificates_of_version_1_are_taken_as_psql_takes_them() {
    let database = Database::new();
    let home = database.home().to_str().unwrap();
    let openssl = |words: String| database.run("openssl", &words.split_whitespace().collect::<Vec<_>>());
    database.certify("ca", "");
    let elliptic = "ec -pkeyopt ec_paramgen_curve:prime256v1";
    for (name, key) in [("rsa", "rsa:2048"), ("elliptic", elliptic), ("fanfs", elliptic)] {
        openssl(format!("req -new -newkey {key} -nodes -subj /CN={name} -keyout {name}.key -out request"));
        // From OpenSSL 3.2 on, only `req` makes them.
        let sign =
            if openssl("version".into()).as_str() < "OpenSSL 3.2" { "x509 -req" } else { "req -x509v1" };
        openssl(format!("{sign} -in request -CA ca.crt -CAkey ca.key -out {name}.crt"));
        assert!(openssl(format!("x509 -in {name}.crt -noout -text")).contains("Version: 1"));
    }
    let rules = "local all all trust\nhostssl all all all cert\n";
    std::fs::write(database.home().join("data/pg_hba.conf"), rules).unwrap();
    for (name, version) in [("rsa", "1.2"), ("rsa", "1.3"), ("elliptic", "1.2"), ("elliptic", "1.3")] {
        let settings = format!(
            "ssl = on\nssl_ca_file = '{home}/ca.crt'\nssl_cert_file = '{home}/{name}.crt'\n\
             ssl_key_file = '{home}/{name}.key'\nssl_max_protocol_version = 'TLSv{version}'\n"
        );
        std::fs::write(database.home().join("data/postgresql.auto.conf"), settings).unwrap();
        database.crash();
        database.start();
        let url = format!("{}?sslcert={home}/fanfs.crt&sslkey={home}/fanfs.key", database.url());
        wait(campaign(&url, Rival::Command).unwrap().release());
    }
}
