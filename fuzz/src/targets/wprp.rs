//! The text of a `.wprp` profile.

use stackloom_wprp::{BUILT_IN_PROFILES, EventDescriptor, Plan, ProfileFile};

use crate::input::settings;

const FAMILY: &str = include_str!("../../../crates/core/wprp/src/family.xml");
const FILTERS: &str = r#"
<HeapEventCollector Id="H" Secure="true"><StackCaching BucketCount="4" CacheSize="64"/></HeapEventCollector>
<SystemProvider Id="K"><Stacks><Stack Value="ReadyThread"/></Stacks></SystemProvider>
<EventProvider Id="A" Name="99a10640-320d-4b37-9e26-c311d86da7ab" ProcessExeFilter="a.exe;b.exe">
  <EventFilters FilterIn="true"><EventId Value="3"/></EventFilters>
  <StackFilters FilterIn="false"><EventId Value="4"/></StackFilters>
  <StackKeywordLevelFilter FilterIn="true" Level="5" MatchAnyKeyword="0x200" MatchAllKeyword="0"/>
  <CaptureStateOnSave><Keyword Value="0x1"/></CaptureStateOnSave>
</EventProvider>
<Profile Id="P" Name="P" DetailLevel="Light" Default="true"><Collectors>
  <EventCollectorId Value="EventCollector_WPREventCollectorInFile">
    <EventProviders><EventProviderId Value="A"/><EventProvider Id="B" Name="B"/></EventProviders>
  </EventCollectorId>
</Collectors></Profile>
"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let whole = |profiles| {
        format!("<WindowsPerformanceRecorder><Profiles>{profiles}</Profiles></WindowsPerformanceRecorder>")
    };
    let texts = [BUILT_IN_PROFILES.into(), whole(FAMILY), whole(FILTERS)];
    texts.map(|text: String| [&[0], text.as_bytes()].concat()).into()
}

pub fn run(input: &[u8]) -> usize {
    let ([memory_bits], text) = settings(input);
    let profiles = match ProfileFile::parse("p.wprp", text) {
        Ok(file) => file.profiles,
        Err(error) => {
            assert!(error.to_string().starts_with("p.wprp:"), "{error}");
            return 0;
        }
    };
    let mut plan = Plan::default();
    profiles.iter().for_each(|profile| plan.merge(profile.plan.clone()));
    plan.buffer_bytes(1 << (memory_bits % 48));
    let _ = (plan.file_limit(), plan.system_keywords(), plan.stacks());
    let event = EventDescriptor { keywords: 0x200, level: 5, ..EventDescriptor::default() };
    for provider in plan.providers() {
        let _ = (provider.admits(&event), provider.wants_stack(&event));
    }
    profiles.len()
}
