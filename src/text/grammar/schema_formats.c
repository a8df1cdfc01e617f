/* The string formats of JSON Schema. Each expression matches the usual spellings, and only valid ones. */
#include "text/grammar/schema.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" MONTH_AND_DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[-+]" CLOCK ")"

#define AMOUNT "\\d{1,9}"
#define MINUTES AMOUNT "M(" AMOUNT "S)?"
#define DURATION_TIME "T(" AMOUNT "H(" MINUTES ")?|" MINUTES "|" AMOUNT "S)"
#define MONTHS AMOUNT "M(" AMOUNT "D)?"
#define DURATION_DATE "(" AMOUNT "Y(" MONTHS ")?|" MONTHS "|" AMOUNT "D)"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|" AMOUNT "W)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define HOSTNAME LABEL "(\\." LABEL ")*"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9A-Fa-f]"
#define GROUP HEX "{1,4}"
/* `left` groups, "::", and up to one more than `right`. */
#define SHORTENED(left, right) "|(" GROUP ":){" #left "}:(" GROUP "(:" GROUP "){0," #right "})?"
#define IPV6                                                                                                 \
    "((" GROUP ":){7}(" GROUP "|:)|::(" GROUP "(:" GROUP "){0,6})?" SHORTENED(1, 5) SHORTENED(2, 4)          \
        SHORTENED(3, 3) SHORTENED(4, 2) SHORTENED(5, 1) SHORTENED(6, 0) ")"

#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "//(" URI_CHARACTER(":") "*@)?" URI_CHARACTER("") "*(:\\d{1,5})?"
#define SEGMENTS "(/" URI_CHARACTER(":@") "*)*"
#define QUERY "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define URI "[A-Za-z][A-Za-z0-9+.-]*:(" AUTHORITY "|/?" URI_CHARACTER(":@") "+)" SEGMENTS QUERY
#define URI_REFERENCE "(" URI "|(" AUTHORITY SEGMENTS "|/?(" URI_CHARACTER("@") "+" SEGMENTS ")?)" QUERY ")"

#define POINTER "(/([^~/]|~[01])*)*"
#define VARIABLE "\\w+\\*?"

/* Groups are one deep, and ranges and counts are those that cannot be out of order. */
#define REGEX_ESCAPE "\\\\[dDwWsSnrt^$\\\\.*+?()[\\]{}|/]"
#define REGEX_CLASS "\\[\\^?(a-[fz]|A-[FZ]|[01]-9|[^^\\\\[\\]-]|" REGEX_ESCAPE ")+-?\\]"
#define REGEX_ATOM "[^^$\\\\*+?()[\\]{}|]|" REGEX_ESCAPE "|" REGEX_CLASS
#define REGEX_COUNT "([*+?]|\\{\\d{1,3},?\\}|\\{[01],[1-9]\\d{0,2}\\}|\\{\\d,[1-9]\\d\\d?\\})\\??"
#define REGEX_OF(atom) "([|^$]|(" atom ")(" REGEX_COUNT ")?)*"

#define WHOLE(regex) "^" regex "$"

static const StringFormat formats[] = {
    {"date-time", WHOLE(DATE "T" TIME), UNBOUNDED},
    {"date", WHOLE(DATE), UNBOUNDED},
    {"time", WHOLE(TIME), UNBOUNDED},
    {"duration", WHOLE(DURATION), UNBOUNDED},
    {"email", WHOLE(EMAIL), 254},
    {"idn-email", WHOLE(EMAIL), 254},
    {"hostname", WHOLE(HOSTNAME), 253},
    {"idn-hostname", WHOLE(HOSTNAME), 253},
    {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}"), UNBOUNDED},
    {"ipv6", WHOLE(IPV6), UNBOUNDED},
    {"uuid", WHOLE(HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"), UNBOUNDED},
    {"uri", WHOLE(URI), UNBOUNDED},
    {"iri", WHOLE(URI), UNBOUNDED},
    {"uri-reference", WHOLE(URI_REFERENCE), UNBOUNDED},
    {"iri-reference", WHOLE(URI_REFERENCE), UNBOUNDED},
    {"json-pointer", WHOLE(POINTER), UNBOUNDED},
    {"relative-json-pointer", WHOLE("(0|[1-9]\\d{0,8})(#|" POINTER ")"), UNBOUNDED},
    {"uri-template",
     WHOLE("([\\w.~!#$&()*+,/:;=?@-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"),
     UNBOUNDED},
    {"regex", WHOLE(REGEX_OF(REGEX_ATOM "|\\((\\?:)?" REGEX_OF(REGEX_ATOM) "\\)")), UNBOUNDED},
};

const StringFormat *schema_find_format(const char *name) {
    for (size_t i = 0; name && i < COUNT_OF(formats); i++)
        if (strcmp(formats[i].name, name) == 0)
            return &formats[i];
    return NULL;
}
