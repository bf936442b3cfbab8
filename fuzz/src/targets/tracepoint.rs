//! The pieces are a tracepoint's format, and records of it.

use stackloom_model::Fields;
use stackloom_perfevent::tracepoint_type;
use stackloom_script::{definitions, format_of, handler_fields, handler_name};

use super::perfdata::{SWITCH, SWITCH_RECORD};
use crate::input::{joined, pieces, settings};

const MORE: &str = r#"	field:unsigned short common_type;	offset:0;	size:2;	signed:0;
	field:u16 ports[2];	offset:8;	size:4;	signed:0;
	field:__rel_loc u64[] list;	offset:12;	size:4;	signed:1;
	field:const char *at;	offset:12;	size:8;	signed:0;

print fmt: "a=%s, \"b\"=%s", __print_flags(REC->mode & ~(1 << 8), "|",
    { (( unsigned long)((mode_t)0x10u | (1UL << 1))), "BOTH" }, { 017 * 2 / 3 % 4 - 'a', "SUM" }),
    REC->on ? __print_symbolic(REC->vec, { NET_RX_SOFTIRQ, "NET_RX" }, { -5, "LOW" }) : "none",
    __get_str(next_comm), __print_hex(__get_dynamic_array(list), 4)
"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let formats = [SWITCH.into(), format!("{SWITCH}{MORE}")];
    formats.map(|format: String| joined(&[0], &[format.into(), SWITCH_RECORD.into()])).into()
}

pub fn run(input: &[u8]) -> usize {
    let mut pieces = pieces(settings::<1>(input).1);
    let format = String::from_utf8_lossy(pieces.next().unwrap_or_default());
    let (declared, tables) = (handler_fields(&format), definitions(&format));
    let Ok(event_type) = tracepoint_type("sched", &format) else { return 0 };
    handler_name(&event_type);
    assert_eq!(format_of(&event_type).as_deref(), Some(&*format));
    let values = pieces.map(|record| {
        let cut_out = declared.iter().filter_map(|(field, _)| field.bytes(record));
        cut_out.count() + Fields::new(&event_type.layout, record).count()
    });
    values.sum::<usize>() + tables.len()
}
