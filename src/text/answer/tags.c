/* The spellings of tags. */
#include "text/answer/tags.h"

#include <strings.h>

enum {
    MAX_TAG_BYTES = MAX_NAME_BYTES + 32,
    MAX_BLANKS_BETWEEN_TAGS = 64,
};

#define PARAMETER_STEM "<parameter"

static bool starts_like(Span word, const char *stem) {
    return word.length >= strlen(stem) && strncasecmp(word.data, stem, strlen(stem)) == 0;
}

static Tag closing_tag(const AnswerParser *parser, Span text, Tag tag) {
    const struct {
        TagKind kind;
        const char *stem;
        const char *exact;
    } tags[] = {
        {TAG_CLOSE_PARAMETER, "par", XML_PARAMETER_CLOSE},
        {TAG_CLOSE_FUNCTION, "func", XML_FUNCTION_CLOSE},
        {TAG_CLOSE_CALL, "tool", parser->format->closer},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (starts_like(tag.word, tags[i].stem))
            return (Tag){tags[i].kind, span_is(text, tags[i].exact), false, tag.word, tag.end};
    return (Tag){.kind = tag.is_broken ? TAG_NONE : TAG_CLOSE_OTHER, .word = tag.word, .end = tag.end};
}

static Span strip(Span text, const char *bytes) {
    while (text.length > 0 && strchr(bytes, text.data[0]))
        text = span_slice(text, 1, text.length);
    while (text.length > 0 && strchr(bytes, text.data[text.length - 1]))
        text.length--;
    return text;
}

/* Also <parameter KEY> and <parameter name="KEY">. `tag.word` is all that follows the stem. */
static Tag parameter_tag(Tag tag) {
    tag.is_exact = starts_like(tag.word, "=");
    if (tag.is_exact) {
        tag.word = span_slice(tag.word, 1, tag.word.length);
        return tag;
    }
    if (tag.is_broken || !starts_like(tag.word, " "))
        return (Tag){0};
    if (starts_like(tag.word, " name="))
        tag.word = span_slice(tag.word, strlen(" name="), tag.word.length);
    tag.word = strip(tag.word, " =\"'");
    return tag;
}

/* A tag that begins with `stem` and goes on to a ">" on the same line. */
static Tag tag_with_stem(const AnswerParser *parser, size_t offset, const char *stem, TagKind kind) {
    Span rest = parser->rest;
    size_t start = offset + strlen(stem), at = start;
    while (at < MIN(rest.length, offset + MAX_TAG_BYTES) && rest.data[at] != '>' && rest.data[at] != '\n')
        at++;
    if (at == rest.length && !parser->is_finishing)
        return (Tag){.kind = TAG_UNDECIDED};
    bool is_broken = at == rest.length || rest.data[at] != '>';
    Tag tag = {kind, true, is_broken, span_slice(rest, start, at), at + !is_broken};
    if (kind == TAG_OPEN_PARAMETER)
        return parameter_tag(tag);
    if (kind == TAG_OPEN_FUNCTION)
        return tag;
    /* Only a whole line stands for a closing tag without its ">". */
    if (is_broken && (at == rest.length || rest.data[at] != '\n'))
        return (Tag){0};
    return closing_tag(parser, span_slice(rest, offset, tag.end), tag);
}

Tag tag_at(const AnswerParser *parser, size_t offset) {
    if (offset == parser->rest.length)
        return (Tag){.kind = !parser->is_finishing ? TAG_UNDECIDED : parser->is_cut_off ? TAG_NONE : TAG_END};
    if (parser->rest.data[offset] != '<')
        return (Tag){0};
    const struct {
        const char *stem;
        TagKind kind;
    } stems[] = {
        {"</", TAG_CLOSE_OTHER},
        {PARAMETER_STEM, TAG_OPEN_PARAMETER},
        {XML_FUNCTION_OPEN, TAG_OPEN_FUNCTION},
        {parser->format->opener, TAG_OPEN_CALL},
    };
    for (size_t i = 0; i < COUNT_OF(stems); i++) {
        Match match = parser_match_at(parser, offset, stems[i].stem);
        if (match == MATCH_PERHAPS)
            return (Tag){.kind = TAG_UNDECIDED};
        if (match == MATCH_YES && stems[i].kind == TAG_OPEN_CALL)
            return (Tag){.kind = TAG_OPEN_CALL, .is_exact = true, .end = offset + strlen(stems[i].stem)};
        if (match == MATCH_YES)
            return tag_with_stem(parser, offset, stems[i].stem, stems[i].kind);
    }
    return (Tag){0};
}

Tag tag_after_blanks(const AnswerParser *parser, size_t offset) {
    size_t at = offset;
    while (at < MIN(parser->rest.length, offset + MAX_BLANKS_BETWEEN_TAGS) && is_blank(parser->rest.data[at]))
        at++;
    return tag_at(parser, at);
}
