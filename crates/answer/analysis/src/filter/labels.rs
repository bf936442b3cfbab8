//! Selecting processes by where they run.

use std::path::Path;

use stackloom_model::ProcessLabels;

/// A process must fit each that is given.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct LabelFilter {
    /// With the groups below it.
    pub cgroup: Option<String>,
    /// The start of an id.
    pub container: Option<String>,
    /// `.service` may be left out.
    pub unit: Option<String>,
}

impl LabelFilter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn admits(&self, labels: &ProcessLabels) -> bool {
        let ProcessLabels { cgroup, container_id, systemd_unit } = labels;
        let is_unit = |name: &str| {
            systemd_unit == name || systemd_unit.strip_suffix(".service") == Some(name)
        };
        let is_below = |group: &str| {
            Path::new(cgroup.trim_start_matches('/')).starts_with(group.trim_start_matches('/'))
        };
        self.cgroup.as_deref().is_none_or(is_below)
            && self
                .container
                .as_deref()
                .is_none_or(|id| !container_id.is_empty() && container_id.starts_with(id))
            && self.unit.as_deref().is_none_or(is_unit)
    }
}
