//! Where a process runs: fields of its [`crate::Kind::ProcessStart`].

use crate::{Fields, Tagged};

const NAMES: [&str; 3] = ["cgroup", "container_id", "systemd_unit"];
const CONTAINER_ID_DIGITS: usize = 64;

/// Each is empty where there is none, or it is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessLabels {
    pub cgroup: String,
    pub container_id: String,
    pub systemd_unit: String,
}

impl ProcessLabels {
    /// Container runtimes and systemd name their cgroups for what runs in them.
    pub fn of_cgroup(path: &str) -> Self {
        let is_id = |word: &&str| {
            word.len() == CONTAINER_ID_DIGITS && word.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        // A container's monitor has the container's id, but runs outside it.
        let groups = path.rsplit('/').filter(|group| !group.contains("conmon"));
        let container_id = groups.flat_map(|group| group.split(['-', '.', ':'])).find(is_id);
        let is_unit = |group: &&str| group.ends_with(".service") || group.ends_with(".scope");
        Self {
            cgroup: path.into(),
            container_id: container_id.unwrap_or_default().into(),
            systemd_unit: path.rsplit('/').find(is_unit).unwrap_or_default().into(),
        }
    }

    pub fn read(fields: Fields) -> Self {
        let mut values: [String; 3] = Default::default();
        for (name, value) in fields {
            if let Some(index) = NAMES.iter().position(|&known| known == name) {
                values[index] = value.as_str().unwrap_or_default().into();
            }
        }
        let [cgroup, container_id, systemd_unit] = values;
        Self { cgroup, container_id, systemd_unit }
    }

    pub fn write(&self, out: &mut Tagged) {
        let values = [&self.cgroup, &self.container_id, &self.systemd_unit];
        for (name, value) in NAMES.into_iter().zip(values).filter(|(_, value)| !value.is_empty()) {
            out.text(name, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runtimes_spellings_give_the_container_and_the_unit() {
        let id = "0123456789abcdef".repeat(4);
        let cases = [
            ("/docker/ID", "ID", ""),
            ("/system.slice/docker-ID.scope", "ID", "docker-ID.scope"),
            ("/kubepods/burstable/pod5f0c-77aa/ID", "ID", ""),
            ("/machine.slice/libpod-ID.scope/container", "ID", "libpod-ID.scope"),
            ("/machine.slice/libpod-conmon-ID.scope", "", "libpod-conmon-ID.scope"),
            ("/system.slice/web.service/workers", "", "web.service"),
        ];
        for (path, container, unit) in cases {
            let labels = ProcessLabels::of_cgroup(&path.replace("ID", &id));
            assert_eq!(labels.container_id, container.replace("ID", &id));
            assert_eq!(labels.systemd_unit, unit.replace("ID", &id));
        }
    }
}
