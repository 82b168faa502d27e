//! Matches nodes by name and by non-consumable resources.

use hansa_model::policy::{
    GlobPattern, ResourceKind, parse_boolean, parse_gpu_capability, parse_thousandths,
};
use hansa_model::{Resources, Text};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeSelector {
    /// Node name patterns. An empty list matches any name.
    pub names: Vec<GlobPattern>,
    pub constraints: Vec<NodeConstraint>,
}

impl NodeSelector {
    pub fn is_unconstrained(&self) -> bool {
        self.names.is_empty() && self.constraints.is_empty()
    }

    pub fn matches_node(&self, attributes: &Resources) -> bool {
        let matches_name = || {
            attributes.get("vnode").is_some_and(|name| GlobPattern::matches_any(&self.names, name))
        };
        (self.names.is_empty() || matches_name())
            && self.constraints.iter().all(|constraint| constraint.is_satisfied_by(attributes))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeConstraint {
    pub name: Text,
    pub value: Text,
    kind: ResourceKind,
}

impl NodeConstraint {
    /// Creates a constraint on resource `name`. If `kind` is `None`, as for a collector's resource,
    /// the kind is inferred from the syntax of `value`.
    pub fn new(name: &Text, value: &Text, kind: Option<ResourceKind>) -> Self {
        let kind = kind.unwrap_or_else(|| match (parse_thousandths(value), parse_boolean(value)) {
            (Some(_), _) => ResourceKind::Minimum,
            (None, Some(_)) => ResourceKind::Boolean,
            (None, None) => ResourceKind::String,
        });
        Self { name: name.clone(), value: value.clone(), kind }
    }

    pub fn is_satisfied_by(&self, attributes: &Resources) -> bool {
        let node_value = attributes.get(&self.name).map(Text::as_str);
        match self.kind {
            ResourceKind::Boolean => {
                let cluster_names = self.name.strip_prefix("cl_").zip(attributes.get("cluster"));
                let is_in_cluster = cluster_names.is_some_and(|(requested, node_clusters)| {
                    contains_item(node_clusters, requested)
                });
                let node_value =
                    node_value.map_or(is_in_cluster, |value| parse_boolean(value) != Some(false));
                parse_boolean(&self.value) == Some(node_value)
            }
            ResourceKind::Minimum | ResourceKind::Counted => {
                Some(node_value.and_then(parse_thousandths).unwrap_or(0))
                    >= parse_thousandths(&self.value)
            }
            ResourceKind::Capability => {
                let capabilities = node_value
                    .into_iter()
                    .flat_map(|list| list.split(','))
                    .filter_map(parse_gpu_capability);
                let Some((capability, _)) = capabilities.max() else { return false };
                let mut requested = self.value.split(',').filter_map(parse_gpu_capability);
                requested.any(|(min_capability, requires_same_major)| {
                    capability >= min_capability
                        && (!requires_same_major || capability / 10 == min_capability / 10)
                })
            }
            ResourceKind::String => {
                let alias = attributes.get("vnode").filter(|_| self.name == "host");
                let values = [node_value, alias.map(Text::as_str)];
                self.matches_value_list(|item| {
                    values.iter().flatten().any(|list| contains_item(list, item))
                })
            }
            ResourceKind::Licence | ResourceKind::Note => true,
        }
    }

    /// Whether the node has one of the listed values, if any are listed, and none of the values
    /// prefixed with `^`.
    fn matches_value_list(&self, has_value: impl Fn(&str) -> bool) -> bool {
        let iter_items = || self.value.split(',').map(str::trim);
        let mut accepted = iter_items().filter(|item| !item.starts_with('^')).peekable();
        (accepted.peek().is_none() || accepted.any(&has_value))
            && !iter_items().filter_map(|item| item.strip_prefix('^')).any(&has_value)
    }
}

fn contains_item(list: &str, item: &str) -> bool {
    list.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(item))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constraint_matches_node_for_each_resource_kind() {
        let node = "vnode=n1 host=n1.example.org cluster=adan spec=4.8 gpu_mem=16gb gpu_cap=7.5 \
                    brno=True os=debian12,debian";
        let parse_pair = |text: &str| {
            text.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap()
        };
        let node: Resources = node.split(' ').map(parse_pair).collect();
        let is_satisfied = |text| {
            let (name, value): (Text, Text) = parse_pair(text);
            NodeConstraint::new(&name, &value, ResourceKind::from_built_in_name(&name))
                .is_satisfied_by(&node)
        };
        let satisfied = "host=n1 host=n1.example.org cluster=adan cluster=^zia cluster=zia,ADAN \
                   cl_adan=True cl_zia=False spec=4.8 spec=4 gpu_mem=10gb gpu_cap=compute_61 \
                   gpu_cap=sm_72 gpu_cap=sm_65,compute_70 brno=true praha=False os=debian";
        for constraint in satisfied.split(' ') {
            assert!(is_satisfied(constraint), "{constraint}");
        }
        let unsatisfied = "host=^n1 host=n2 cluster=^adan cluster=^zia,^adan cl_adan=False cl_zia=True \
                     spec=4.81 gpu_mem=17gb gpu_cap=compute_80 gpu_cap=sm_61 brno=False \
                     praha=True os=centos arch=arm";
        for constraint in unsatisfied.split(' ') {
            assert!(!is_satisfied(constraint), "{constraint}");
        }
    }
}
