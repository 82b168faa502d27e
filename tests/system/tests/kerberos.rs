//! Kerberos authentication of commands, against an MIT KDC on loopback.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

use hansa_system_tests::{Account, create_public_directory};
use hansa_tests::json::{AuditEntry, Job, Replica};
use hansa_tests::{BackgroundCommand, TestCommand, build_hansa_command, wait_until};
use tempfile::TempDir;

const LOCAL_REALM: &str = "HOME.TEST";
/// A realm that the KDC of `LOCAL_REALM` trusts, so its principals can get a service ticket, but
/// that the site does not trust.
const OTHER_REALM: &str = "OTHER.TEST";

/// Two realms and one site. The principal `ann` is a user, and `ann/admin` is an operator.
struct KerberosFixture {
    ann: Account,
    dir: TempDir,
    daemons: Vec<BackgroundCommand>,
}

impl KerberosFixture {
    fn new() -> Self {
        let mut fixture =
            Self { ann: Account::new("ann"), dir: create_public_directory(), daemons: Vec::new() };
        fixture.start_kdc();
        let ann = &fixture.ann.name;
        let policy = format!(
            "default_queue = 'batch'\n[queues.batch]\n\
             [users]\nallow = ['principal:*@{LOCAL_REALM}']\noperators = ['principal:{ann}/admin@{LOCAL_REALM}']\n\
             [kerberos]\nrealms = ['{LOCAL_REALM}']\naccounts = {{ '{ann}/admin@{LOCAL_REALM}' = '{ann}' }}\n"
        );
        fs::write(fixture.get_path("policy.toml"), policy).expect("failed to write policy.toml");
        fixture
            .build_local_command(&["init", "brno", "--policy", "policy.toml"])
            .args(&build_server_options("first"))
            .expect_success();
        fixture.start_server("first", "");
        fixture
    }

    fn start_kdc(&mut self) {
        let free_address =
            TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let (kdc_address, dir) =
            (free_address.expect("failed to find a free port"), self.dir.path().display());
        let format_realm = |name| {
            format!(
                "{name} = {{\n kdc = {kdc_address}\n database_name = {dir}/{name}.db\n \
                 key_stash_file = {dir}/{name}.stash\n}}\n"
            )
        };
        let config = format!(
            "[libdefaults]\ndefault_realm = {LOCAL_REALM}\ndns_lookup_kdc = false\nrdns = false\n\
             dns_canonicalize_hostname = false\nqualify_shortname = \"\"\nclockskew = 2\n\
             [kdcdefaults]\nkdc_listen = {kdc_address}\nkdc_tcp_listen = {kdc_address}\n\
             [domain_realm]\nlocalhost = {LOCAL_REALM}\n[realms]\n{}{}",
            format_realm(LOCAL_REALM),
            format_realm(OTHER_REALM)
        );
        fs::write(self.get_path("krb5.conf"), config).expect("failed to write krb5.conf");
        let ann = &self.ann.name;
        for realm in [LOCAL_REALM, OTHER_REALM] {
            self.build_command("kdb5_util", &["-r", realm, "-P", "master", "create", "-s"])
                .expect_success();
            for name in [
                ann,
                &format!("{ann}/admin"),
                "root",
                &format!("krbtgt/{LOCAL_REALM}@{OTHER_REALM}"),
            ] {
                self.build_command(
                    "kadmin.local",
                    &["-r", realm, "addprinc", "-pw", "secret", name],
                )
                .expect_success();
            }
        }
        self.build_command("kadmin.local", &["addprinc", "-randkey", "hansa/localhost"])
            .expect_success();
        self.rotate_service_key();
        self.daemons.push(
            self.build_command("krb5kdc", &["-n", "-r", LOCAL_REALM, "-r", OTHER_REALM]).spawn(),
        );
        wait_until("the KDC listens", || TcpStream::connect(kdc_address).is_ok());
    }

    fn rotate_service_key(&self) {
        self.build_command("kadmin.local", &["ktadd", "-k", "keytab", "hansa/localhost"])
            .expect_success();
    }

    fn start_server(&mut self, name: &str, token: &str) {
        let server = self
            .build_local_command(&["server"])
            .args(&build_server_options(name))
            .env("HANSA_JOIN_TOKEN", token);
        self.daemons.push(server.spawn());
        let socket = self.get_path(name).join("server.sock");
        let list_queues =
            || build_hansa_command(&["queues"]).env("HANSA_SOCKET", &socket).capture_output();
        wait_until("the server responds", || list_queues().code == Some(0));
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn with_kerberos_environment(&self, command: TestCommand) -> TestCommand {
        (command.current_dir(self.dir.path()))
            .env("KRB5_CONFIG", self.get_path("krb5.conf"))
            .env("KRB5_KDC_PROFILE", self.get_path("krb5.conf"))
            .env("KRB5CCNAME", self.get_path("tickets"))
            .env("KRB5RCACHEDIR", self.dir.path())
    }

    fn build_command(&self, program: &str, args: &[&str]) -> TestCommand {
        self.with_kerberos_environment(TestCommand::new(program).args(args))
    }

    /// Builds a `hansa` command that runs as root through the first server's socket.
    fn build_local_command(&self, args: &[&str]) -> TestCommand {
        self.with_kerberos_environment(build_hansa_command(args))
            .env("HANSA_SOCKET", self.get_path("first/server.sock"))
    }

    fn build_remote_command(&self, args: &[&str]) -> TestCommand {
        self.with_ticket(self.with_kerberos_environment(build_hansa_command(args)))
    }

    /// Directs `command` to the most recently added replica, authenticating with the cached ticket,
    /// if any.
    fn with_ticket(&self, command: TestCommand) -> TestCommand {
        let replicas: Vec<Replica> =
            self.build_local_command(&["replica", "list", "--json"]).parse_json_output();
        let last_address = &replicas.last().expect("the site must have a replica").address;
        command.env("HANSA_SERVER", last_address.replace("127.0.0.1", "localhost"))
    }

    fn acquire_ticket(&self, principal: &str, lifetime: &str) {
        self.build_command("kinit", &["-l", lifetime, principal])
            .stdin("secret\n")
            .expect_success();
    }
}

fn build_server_options(name: &str) -> [&str; 6] {
    ["--dir", name, "--listen", "127.0.0.1:0", "--keytab", "keytab"]
}

#[track_caller]
fn assert_rejected(command: TestCommand, cause: &str) {
    let error_message = command.expect_failure();
    assert!(error_message.contains(cause), "{cause:?} is not in {error_message:?}");
}

#[test]
#[ignore = "needs tests/system/run"]
fn ticket_authenticates_user_or_operator_at_any_replica() {
    let mut fixture = KerberosFixture::new();
    let token = fixture.build_local_command(&["replica", "invite"]).expect_success();
    fixture.start_server("follower", &token);
    fixture.build_local_command(&["links", "bin"]).expect_success();
    let ann = &fixture.ann.name;

    fixture.acquire_ticket(ann, "1h");
    let id = fixture
        .with_ticket(fixture.build_command("bin/qsub", &["-h"]))
        .stdin("true\n")
        .expect_success();
    let jobs: Vec<Job> =
        fixture.build_remote_command(&["jobs", "--json", id.trim()]).parse_json_output();
    assert!(jobs[0].owner.starts_with(ann), "{jobs:?}");
    for privileged_arguments in
        [&["token"][..], &["audit"], &["backup", "stolen"], &["replica", "remove", "2"]]
    {
        assert_rejected(fixture.build_remote_command(privileged_arguments), "Unauthorized");
    }

    fixture.acquire_ticket(&format!("{ann}/admin"), "1h");
    fixture.build_remote_command(&["ca", "rotate"]).expect_success();
    fixture.build_remote_command(&["backup", "backup"]).expect_success();
    let audit: Vec<AuditEntry> =
        fixture.build_remote_command(&["audit", "--json"]).parse_json_output();
    assert_eq!(audit.last().map(|entry| &entry.operator), Some(ann));
}

#[test]
#[ignore = "needs tests/system/run"]
fn invalid_ticket_is_rejected_with_cause() {
    let fixture = KerberosFixture::new();
    let ann = &fixture.ann.name;
    assert_rejected(fixture.build_remote_command(&["jobs"]), "No Kerberos credentials");

    fixture.acquire_ticket(&format!("{ann}@{OTHER_REALM}"), "1h");
    assert_rejected(
        fixture.build_remote_command(&["jobs"]),
        &format!("does not accept the realm of {ann}@{OTHER_REALM}"),
    );

    fixture.acquire_ticket("root", "1h");
    assert_rejected(fixture.build_remote_command(&["jobs"]), "not listed in [kerberos.accounts]");

    fixture.acquire_ticket(ann, "3s");
    wait_until("the ticket has expired", || {
        fixture.build_command("klist", &["-s"]).capture_output().code != Some(0)
    });
    wait_until("the clock skew allowance has elapsed", || {
        fixture.build_remote_command(&["jobs"]).capture_output().code != Some(0)
    });
    assert_rejected(fixture.build_remote_command(&["jobs"]), "expired");

    // A server without the current service key cannot authenticate as the service.
    fixture.build_command("kadmin.local", &["cpw", "-randkey", "hansa/localhost"]).expect_success();
    fixture.acquire_ticket(ann, "1h");
    assert_rejected(fixture.build_remote_command(&["jobs"]), "cannot accept the ticket");
    fixture.rotate_service_key();
    fixture.acquire_ticket(ann, "1h");
    fixture.build_remote_command(&["jobs"]).expect_success();
}
