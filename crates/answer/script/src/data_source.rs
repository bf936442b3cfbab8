//! The text of `datasrc_decode`, from the bit fields of `perf_mem_data_src`.

const OPERATIONS: [&str; 5] = ["N/A", "LOAD", "STORE", "PFETCH", "EXEC"];
/// An empty name stands for a bit that says hit or miss.
const LEVELS: [&str; 14] = [
    "N/A",
    "",
    "",
    "L1",
    "LFB/MAB",
    "L2",
    "L3",
    "Local RAM",
    "Remote RAM (1 hop)",
    "Remote RAM (2 hops)",
    "Remote Cache (1 hop)",
    "Remote Cache (2 hops)",
    "I/O",
    "Uncached",
];
const HOPS: [&str; 4] = ["core, same node", "node, same socket", "socket, same board", "board"];
const LEVEL_NUMBERS_FROM_9: [&str; 7] =
    ["CXL", "I/O", "Any cache", "LFB/MAB", "RAM", "PMEM", "N/A"];
const SNOOPS: [&str; 7] = ["N/A", "None", "Hit", "Miss", "HitM", "Fwd", "Peer"];
const TLB_LEVELS: [&str; 7] = ["N/A", "", "", "L1", "L2", "Walker", "Fault"];

pub fn describe_data_source(source: u64) -> String {
    let field = |shift: u32, width: u32| source >> shift & ((1 << width) - 1);
    let operation = OPERATIONS.get(field(0, 5).trailing_zeros() as usize).unwrap_or(&"No");

    let mut place = String::new();
    if field(37, 1) == 1 {
        place += "Remote ";
    }
    let mut level = match (field(43, 3) as usize).checked_sub(1) {
        Some(hops) => {
            place += &format!("{} ", HOPS.get(hops).unwrap_or(&"N/A"));
            Vec::new()
        }
        None => names(field(5, 14), &LEVELS),
    };
    level.extend(match field(33, 4) as usize {
        0 => None,
        number @ ..9 => Some(format!("L{number}")),
        number => Some(LEVEL_NUMBERS_FROM_9[number - 9].into()),
    });
    let level = or_unavailable(place + &level.join(" or ")) + &outcome(field(5, 14));

    let snoop = or_unavailable(names(field(19, 5) | field(38, 2) << 5, &SNOOPS).join(" or "));
    let tlb =
        or_unavailable(names(field(26, 7), &TLB_LEVELS).join(" or ")) + &outcome(field(26, 7));
    let locked = ["N/A", "Yes"].get(field(24, 2).trailing_zeros() as usize).unwrap_or(&"No");
    let blocked = match field(40, 3) {
        bits if bits == 0 || bits & 1 == 1 => " N/A".into(),
        bits => names(bits, &["", " Data", " Addr"]).concat(),
    };
    format!("|OP {operation}|LVL {level}|SNP {snoop}|TLB {tlb}|LCK {locked}|BLK {blocked}")
}

fn names(bits: u64, names: &[&str]) -> Vec<String> {
    let set =
        names.iter().enumerate().filter(|(bit, name)| bits >> bit & 1 == 1 && !name.is_empty());
    set.map(|(_, name)| name.to_string()).collect()
}

fn outcome(bits: u64) -> String {
    names(bits, &["", " hit", " miss"]).concat()
}

fn or_unavailable(text: String) -> String {
    if text.is_empty() { "N/A".into() } else { text }
}
