//! Renders the initial, commented policy file of a new site.

use crate::{SiteName, Text, UserName};

#[derive(Clone, Debug)]
pub struct TemplateOptions {
    pub operator: UserName,
    /// The site serves only its operator.
    pub single_user: bool,
    /// Name and path of each filesystem that other sites mount too.
    pub filesystems: Vec<(Text, Text)>,
    /// Peer sites whose users are mapped to local accounts of the same name.
    pub mapped_peers: Vec<SiteName>,
}

pub fn render_template(options: &TemplateOptions) -> String {
    let operator = &options.operator;
    let (role_settings, remote_users) = if options.single_user {
        let comment = "# The site serves this account alone, as its operator.";
        (format!("{comment}\nsingle_user = \"{operator}\""), operator.as_str())
    } else {
        let comment = "# root is always an operator.";
        (format!("{comment}\noperators = [\"{operator}\"]\n{OTHER_ROLES_TEMPLATE}"), "*")
    };
    let peers: Vec<_> =
        options.mapped_peers.iter().map(|peer| format!("\"{remote_users}@{peer}\"")).collect();
    let map = match peers.as_slice() {
        [] => {
            format!("# [[users.map]]\n# from = [\"{remote_users}@othersite\"]\n# to = \"{{name}}\"")
        }
        peers => format!("[[users.map]]\nfrom = [{}]\nto = \"{{name}}\"", peers.join(", ")),
    };
    let shared: toml::Table = options
        .filesystems
        .iter()
        .map(|(name, path)| (name.to_string(), path.as_str().into()))
        .collect();
    let filesystems =
        if shared.is_empty() { "# home = \"/home\"\n".into() } else { shared.to_string() };
    format!(
        include_str!("template.toml"),
        role_settings = role_settings,
        map = map,
        filesystems = filesystems
    )
}

const OTHER_ROLES_TEMPLATE: &str = "\
# monitors = [\"group:helpdesk\"]
# allow = [\"group:research\", \"!mallory\"]";
