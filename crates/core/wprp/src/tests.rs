use super::*;

fn parse(body: &str) -> anyhow::Result<ProfileFile> {
    let text = format!(
        "<WindowsPerformanceRecorder><Profiles>\n{body}</Profiles></WindowsPerformanceRecorder>"
    );
    ProfileFile::parse("p.wprp", text.as_bytes())
}

fn error_of(body: &str) -> String {
    parse(body).err().expect("it should be refused").to_string()
}

const FAMILY: &str = concat!("\n", include_str!("family.xml"));

#[test]
fn bases_are_set_added_to_and_removed_from() {
    let file = parse(FAMILY).unwrap();
    assert_eq!(file.warnings, [""; 0]);
    let [p, q, r] = &file.profiles[..] else { panic!("three profiles") };
    assert_eq!(p.plan.system_keywords(), ["CSwitch", "Loader"]);
    assert_eq!(q.plan.system_keywords(), ["CSwitch", "0x20"]);
    assert_eq!((q.name.as_str(), q.mode), ("P", Mode::Memory));
    let settings: Vec<_> =
        q.plan.providers().iter().map(|p| (p.level, p.keywords, p.stack)).collect();
    assert_eq!(settings, [(4, 7, false), (4, 6, true)]);
    assert_eq!(p.plan.buffer_bytes(1000 << 20), (15 << 20) + 640 * 1024);
    assert_eq!(p.plan.buffer_bytes(9000 << 20), (20 << 20) + 640 * 1024);
    assert_eq!(p.plan.file_limit(), Some(FileLimit { bytes: 3 << 20, circular: true }));
    assert_eq!(r.plan.buffer_bytes(0), 16 * 64 * 1024);
    assert!(r.plan.system_keywords().is_empty());
}

#[test]
fn names_hash_to_the_guids_that_windows_gives_them() {
    assert_eq!(guid_of_name("MySource").to_string(), "a61ea624-4944-55fc-c2a8-37838829438d");
    assert_eq!(guid_of_name("PerfView").to_string(), "a8a71ac1-040f-54a2-07ca-00a89b5ab761");
}

#[test]
fn merged_profiles_share_their_collectors() {
    let plan = select(&["minimal".into(), "Default.Verbose".into()], Mode::File).unwrap().plan;
    assert_eq!(plan, select(&["Default".into()], Mode::File).unwrap().plan);
    assert_eq!(plan.buffer_bytes(0), 512 << 20);
}

#[test]
fn a_stack_filter_decides_which_events_have_stacks() {
    let plan = select(&[], Mode::File).unwrap().plan;
    let event = |keywords| EventDescriptor { keywords, level: 5, ..Default::default() };
    assert!(plan.providers()[0].admits(&event(0x800)));
    assert!(plan.providers()[0].wants_stack(&event(0x200)));
    assert!(!plan.providers()[0].wants_stack(&event(0x800)));
}

#[test]
fn errors_name_the_line_and_the_nearest_spelling() {
    for (right, wrong, expected) in [
        (
            "Value=\"K2\"",
            "Value=\"K2x\"",
            "16: no SystemProvider has the id \"K2x\"; did you mean \"K2\"?",
        ),
        ("\"memory\"", "\"Memry\"", "15: the LoggingMode of <Profile> is \"Memry\""),
        ("Level=\"4\"", "Level=\"256\"", "9: the Level of <EventProvider> is \"256\""),
        (
            "Id=\"B\"",
            "Id=\"A\"",
            "10: duplicate EventProvider id \"A\" at line 10, first defined at line 9",
        ),
        ("Id=\"K\"", "Id=\"K\" Base=\"K2\"", "7: the Base \"K\" leads in a circle"),
        ("</EventCollector>", "</EventColector>", "3: this is not well-formed XML"),
    ] {
        let error = error_of(&FAMILY.replace(right, wrong));
        assert!(error.starts_with(&format!("p.wprp:{expected}")), "{error}");
    }
    let warnings = parse(&FAMILY.replace("cswitch", "CSwich")).unwrap().warnings;
    assert_eq!(
        warnings,
        ["p.wprp:6: unknown system keyword \"CSwich\"; did you mean \"CSwitch\"?"]
    );
}

#[test]
fn runaway_files_are_refused() {
    assert!(error_of(&"<a b='/>'>".repeat(100_000)).contains("nest more than"));
    let heirs: String = (0..3000).map(|id| format!("<Profile Id='{id}' Base='Big'/>")).collect();
    let big = format!("<Profile Id='Big' Name='Big' Description='{}'/>", "x".repeat(100_000));
    assert!(error_of(&(big + &heirs)).contains("expand to more than"));
}

#[test]
fn a_profile_that_asks_for_switches_gets_them_all_beside_the_light_one() {
    let economy = |specs: &[&str]| {
        let specs: Vec<String> = specs.iter().map(|&spec| spec.into()).collect();
        select(&specs, Mode::File).unwrap().economy
    };
    assert_eq!(economy(&[]), Economy::InStorms);
    assert_eq!(economy(&["Default"]), Economy::Off);
    assert_eq!(economy(&["default.light", "Minimal"]), Economy::Light);
    assert_eq!(economy(&["Default.Light", "Default"]), Economy::Off);
}
