//! The W3C trace context that ties a call to its caller's trace.

use std::fmt;

/// A `traceparent` that is known to be well formed, and so is safe to log.
#[derive(Clone, Copy, PartialEq)]
pub struct TraceParent([u8; Self::BYTES]);

impl TraceParent {
    pub const HEADER: &str = "traceparent";
    const BYTES: usize = 55;

    /// Returns `None` for a malformed value, which the standard says to ignore.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (known, rest) = text.split_first_chunk::<{ Self::BYTES }>()?;
        let mut fields = known.split(|&byte| byte == b'-');
        let mut field = |digits: usize| {
            let is_hex = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            fields.next().filter(|field| field.len() == digits && field.iter().all(is_hex))
        };
        let [version, trace_id, parent_id, _flags] = [field(2)?, field(32)?, field(16)?, field(2)?];
        let has_ids = [trace_id, parent_id].iter().all(|id| id.iter().any(|&digit| digit != b'0'));
        // A later version may add fields.
        let ends_well = rest.is_empty() || (version != b"00" && rest[0] == b'-');
        (has_ids && version != b"ff" && ends_well).then_some(Self(*known))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl fmt::Debug for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_value_is_kept() {
        let good = "00-0123456789abcdef0123456789abcdef-00000000000000a1-01";
        let parse = |text: &str| TraceParent::parse(text.as_bytes()).map(|trace| trace.as_str().to_owned());
        assert_eq!(parse(good).unwrap(), good);
        let later = good.replacen("00", "01", 1);
        assert_eq!(parse(&format!("{later}-\nmore")).unwrap(), later);
        for bad in [
            good.to_uppercase(),
            good.replace("a1", "00"),
            good.replacen("00", "ff", 1),
            good.replace("-01", "-\n1"),
            format!("{good}-more"),
            good[1..].to_owned(),
        ] {
            assert_eq!(parse(&bad), None, "{bad}");
        }
    }
}
