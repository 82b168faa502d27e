//! `hansa web`: dashboard sign-in links, and tokens for the HTTP API.

use anyhow::{Result, ensure};
use hansa_client::{ApiTokenKind, Client};
use hansa_model::{DurationMs, TokenNumber};
use hansa_views::ApiToken;

use crate::output::{FormatOptions, TableRow, format_local_time, print_line};

const SIGN_IN_LINK_VALIDITY: DurationMs = DurationMs::from_secs(600);

#[derive(clap::Args)]
pub struct WebArgs {
    #[command(subcommand)]
    action: Option<WebCommand>,
}

#[derive(clap::Subcommand)]
enum WebCommand {
    /// Print a bearer token that authenticates as you
    Token {
        #[arg(long, value_name = "DURATION", default_value = "30d")]
        valid_for: DurationMs,
        /// A label for the token, shown by `hansa web tokens`
        #[arg(long, default_value = "script")]
        label: String,
    },
    /// List your tokens, or all tokens if you are an operator
    Tokens(FormatOptions),
    /// Revoke a token, by its id in `hansa web tokens`
    Revoke { id: TokenNumber },
}

impl WebArgs {
    pub fn run_command(self, client: &mut Client) -> Result<()> {
        match self.action {
            None => print_line(create_sign_in_link(client)?),
            Some(WebCommand::Token { valid_for, label }) => {
                ensure!(valid_for > DurationMs::ZERO, "--valid-for must be greater than 0");
                print_line(client.issue_token(ApiTokenKind::Ordinary, &label, valid_for)?.0)
            }
            Some(WebCommand::Tokens(format)) => {
                format.print_list::<ApiToken>(client.list_tokens()?)
            }
            Some(WebCommand::Revoke { id }) => {
                client.revoke_token(id)?;
                print_line(format!("Token {id} is revoked"))
            }
        }
    }
}

/// Creates a sign-in link. The secret is in the URL fragment, which browsers do not send to servers
/// or proxies.
pub fn create_sign_in_link(client: &mut Client) -> Result<String> {
    let url = client.get_web_url()?;
    let (secret, _) =
        client.issue_token(ApiTokenKind::OneTime, "sign-in link", SIGN_IN_LINK_VALIDITY)?;
    Ok(format!("{url}/#sign-in={secret}"))
}

impl TableRow for ApiToken {
    const COLUMNS: &[&str] = &["id", "user", "expires", "label"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.id.to_string(),
            self.user.clone(),
            format_local_time(self.expires),
            self.label.clone(),
        ]
    }
}
