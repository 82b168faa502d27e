//! Parses step dependencies such as `dependency = (step1 == 0) && (step2 >= 0)`.

use hansa_model::{DependencyKind, ValueError};

/// Converts each condition of `expression` to a PBS dependency type and an index into
/// `earlier_steps`.
pub(super) fn parse_dependencies(
    expression: &str,
    earlier_steps: &[String],
) -> Result<Vec<(DependencyKind, usize)>, ValueError> {
    let create_error = |cause: &str| ValueError::new("dependency", expression, cause);
    let stripped = expression.replace(|c: char| c.is_whitespace() || "()".contains(c), "");
    let parse_condition = |term: &str| {
        let (step, comparison) =
            term.split_at(term.find(['=', '!', '<', '>']).unwrap_or(term.len()));
        let kind = match comparison.to_ascii_uppercase().as_str() {
            "==0" | "<=0" | "<1" => DependencyKind::AfterOk,
            "!=0" | ">0" | ">=1" => DependencyKind::AfterNotOk,
            ">=0" | ">-1" | "!=CC_NOTRUN" | "!=CC_REMOVED" => DependencyKind::AfterAny,
            _ => return Err(create_error("Hansa can test for == 0, != 0 and >= 0, joined by &&")),
        };
        let index = earlier_steps.iter().position(|name| name == step);
        Ok((
            kind,
            index.ok_or_else(|| create_error(&format!("no earlier step is named {step:?}")))?,
        ))
    };
    let mut conditions =
        stripped.split("&&").map(parse_condition).collect::<Result<Vec<_>, _>>()?;
    conditions.sort_unstable();
    conditions.dedup();
    Ok(conditions)
}
