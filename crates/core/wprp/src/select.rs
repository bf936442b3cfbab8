//! Loads profile files, and chooses from them as `wpr -start` does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::resolve::Resolver;
use crate::{Detail, Mode, Plan, Profile, document, suggestion};

/// The text of the `Default`, `Requests`, `Minimal` and `ARM64` profiles.
pub const BUILT_IN_PROFILES: &str = include_str!("../profiles/stackloom.wprp");
const WPR_STAND_INS: &str = include_str!("../profiles/wpr.wprp");
const USUAL_PROFILES: &[&str] =
    if cfg!(target_os = "linux") { &["Default", "Requests"] } else { &["Default"] };
const MAX_FILE_BYTES: u64 = 4 << 20;

pub struct ProfileFile {
    pub profiles: Vec<Profile>,
    /// Each starts with its file and line.
    pub warnings: Vec<String>,
}

impl ProfileFile {
    pub fn built_in() -> Result<Self> {
        Self::parse("built-in profiles", BUILT_IN_PROFILES.as_bytes())
    }

    pub fn load(path: &Path) -> Result<Self> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the profile {name}"))?;
        let limit = MAX_FILE_BYTES >> 20;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "{name}: a profile can have {limit} MB at most"
        );
        Self::parse(&name, &bytes)
    }

    /// `name` is what errors call the file.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        let mut warnings = Vec::new();
        let ambient = document::parse("WPR's own", WPR_STAND_INS.as_bytes(), &mut warnings)?;
        let root = document::parse(name, bytes, &mut warnings)?;
        let profiles = Resolver::new(&root, &ambient).and_then(|resolver| resolver.profiles());
        let profiles = profiles.and_then(|profiles| match profiles.is_empty() {
            true => Err(root.error("there is no <Profile> within <Profiles>")),
            false => Ok(profiles),
        });
        match profiles {
            Ok(profiles) => Ok(Self { profiles, warnings }),
            // A misspelt element or attribute is often the cause.
            Err(error) => bail!([vec![error.to_string()], warnings].concat().join("\n")),
        }
    }

    /// `wanted` is `Name[.Verbose|.Light]`, an id, or empty for the file's default.
    /// A profile that lacks `mode` is taken in the mode that it has.
    fn choose(&self, wanted: &str, mode: Mode) -> Option<&Profile> {
        let named = |name: &str| {
            self.profiles.iter().find(|profile| profile.name.eq_ignore_ascii_case(name))
        };
        let (like, detail) = if wanted.is_empty() {
            let default = self.profiles.iter().find(|profile| profile.default);
            (default.or(named("Default")).or(self.profiles.first())?, None)
        } else if let Some(profile) = named(wanted) {
            (profile, None)
        } else {
            let profile = self.profiles.iter().find(|profile| {
                profile.id.eq_ignore_ascii_case(wanted)
                    || profile.spelling().eq_ignore_ascii_case(wanted)
            })?;
            (profile, Some(profile.detail))
        };
        let variants = self.profiles.iter().filter(|profile| profile.name == like.name);
        variants
            .filter(|profile| detail.is_none_or(|detail| detail == profile.detail))
            .min_by_key(|profile| (profile.detail == Detail::Light, profile.mode != mode))
    }
}

impl Profile {
    fn spelling(&self) -> String {
        format!("{}.{:?}", self.name, self.detail)
    }
}

/// What a recording may leave out to cost less. WPR's profiles have no words for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Economy {
    /// A profile was named, and all that it asks for is recorded.
    #[default]
    Off,
    /// No profile was named. In a storm of switches, the briefest waits may be summed.
    InStorms,
    /// The built-in `Default.Light`, beside no other profile that asks for switches.
    Light,
}

/// Several profiles as one plan.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Selection {
    pub ids: Vec<String>,
    pub plan: Plan,
    pub economy: Economy,
    pub warnings: Vec<String>,
}

/// Merges profiles, each a built-in name or `file.wprp[!Name[.Verbose|.Light]]`. None at all
/// means `Default` and, where that can be recorded, `Requests`.
pub fn select(specs: &[String], mode: Mode) -> Result<Selection> {
    let mut selection = Selection::default();
    let usual = if specs.is_empty() { USUAL_PROFILES } else { &[] };
    let (mut has_light, mut wants_every_switch) = (false, false);
    for spec in specs.iter().map(String::as_str).chain(usual.iter().copied()) {
        let (file, wanted) = open(spec)?;
        let profile = file.choose(wanted, mode).with_context(|| {
            let mut names: Vec<_> = file.profiles.iter().map(Profile::spelling).collect();
            names.dedup();
            let plain = file.profiles.iter().map(|profile| profile.name.as_str());
            let hint = suggestion(wanted, plain.chain(names.iter().map(String::as_str)));
            let choices = names.join(", ");
            format!("{spec}: there is no profile \"{wanted}\"{hint}\nThe choices are {choices}.")
        })?;
        if spec.to_ascii_lowercase().starts_with("default.light") && !is_file(spec) {
            has_light = true;
        } else {
            let is_switch = |keyword: &&str| keyword.ends_with("CSwitch");
            wants_every_switch |= profile.plan.system_keywords().iter().any(is_switch);
        }
        selection.ids.push(profile.id.clone());
        selection.plan.merge(profile.plan.clone());
        crate::plan::unite(&mut selection.warnings, file.warnings);
    }
    if specs.is_empty() {
        selection.economy = Economy::InStorms;
    } else if has_light && !wants_every_switch {
        selection.economy = Economy::Light;
    }
    Ok(selection)
}

fn is_file(spec: &str) -> bool {
    spec.contains(['!', '/', '\\']) || spec.to_lowercase().ends_with(".wprp")
}

/// The file that `spec` names, and the profile that it wants from there.
fn open(spec: &str) -> Result<(ProfileFile, &str)> {
    let (path, wanted) = match spec.rsplit_once('!') {
        Some(parts) if !Path::new(spec).exists() => parts,
        _ => (spec, ""),
    };
    if is_file(spec) {
        return Ok((ProfileFile::load(Path::new(path))?, wanted));
    }
    let mut built_in = ProfileFile::built_in()?;
    if built_in.choose(spec, Mode::File).is_none() {
        if Path::new(spec).is_file() {
            return Ok((ProfileFile::load(Path::new(spec))?, ""));
        }
        built_in
            .profiles
            .extend(ProfileFile::parse("WPR's own", WPR_STAND_INS.as_bytes())?.profiles);
    }
    Ok((built_in, spec))
}
